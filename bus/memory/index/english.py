"""The little that ranking knows about English, beyond what the stemmer does."""

# Indexed like any word, but searched for only when a query holds nothing else.
_FUNCTION_WORDS = """
a about above after again against all also am an and any are aren as at be because been before being below
between both but by can cannot could couldn d did didn do does doesn doing don done down during each few for
from further had hadn has hasn have haven having he her here hers herself him himself his how i if in into is
isn it its itself just ll m many me might more most much must my myself no nor not of off on once only or
other our ours ourselves out over own re s same shall she should shouldn so some such t than that the their
theirs them themselves then there these they this those through to too under until up us ve very was wasn we
were weren what when where which while who whom whose why will with would wouldn you your yours yourself
yourselves
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())

# A suffix stemmer cannot join these to their base form. Forms that are also common words of their own
# (left, bit, rose, ground) are not listed.
_IRREGULAR = """
become:became begin:began,begun break:broke,broken bring:brought build:built buy:bought catch:caught
child:children choose:chose,chosen come:came deal:dealt dig:dug draw:drew,drawn drink:drank,drunk
drive:drove,driven eat:ate,eaten fall:fell,fallen feed:fed feel:felt fight:fought find:found fly:flew,flown
foot:feet forget:forgot,forgotten freeze:froze,frozen get:got,gotten give:gave,given go:went,gone,goes
grow:grew,grown hang:hung hear:heard hide:hid,hidden hold:held index:indices keep:kept know:knew,known
lead:led learn:learnt lend:lent lose:lost make:made man:men mean:meant meet:met mouse:mice
override:overrode,overridden overwrite:overwrote,overwritten pay:paid person:people rebuild:rebuilt
rewrite:rewrote,rewritten
ride:rode,ridden run:ran say:said see:saw,seen seek:sought sell:sold send:sent shoot:shot show:shown
sing:sang,sung sit:sat sleep:slept speak:spoke,spoken spend:spent stand:stood steal:stole,stolen stick:stuck
swim:swam,swum take:took,taken teach:taught tell:told think:thought throw:threw,thrown tooth:teeth
understand:understood wake:woke,woken wear:wore,worn win:won woman:women write:wrote,written
"""
_FORMS_BY_BASE = dict(entry.split(":") for entry in _IRREGULAR.split())
BASE_FORMS = {form: base for base, forms in _FORMS_BY_BASE.items() for form in forms.split(",")}

_TIME_WORDS = """
yesterday today tonight tomorrow ago last next since recently day days week weeks weekend month months year
years hour hours minute minutes morning evening night daily nightly weekly monthly monday tuesday wednesday
thursday friday saturday sunday january february march april june july august september october november
december spring summer autumn winter
"""
TIME_WORDS = frozenset(_TIME_WORDS.split())
