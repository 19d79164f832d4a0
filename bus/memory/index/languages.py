"""Telling a query that is not English, since the models that we ship understand little else."""

import re

from acmi_bus.bus.memory.index.english import FUNCTION_WORDS
from acmi_bus.bus.memory.index.tokenizer import normalized

# Some are words of substance in English (die, pour, van, os), so a list must outnumber the English one.
_FUNCTION_WORDS = {
    "Dutch": """aan als bij dat de deze die dit een en er heeft het hoe hoeveel ik in is je kan met moet naar
        niet of om ons onze op te uit van voor waar waarom wanneer wat we welke wie wordt worden zijn""",
    "French": """a au aux avec c ce ces cette combien comment d dans de des doit du elle en est et faut il
        ils j je l la le les mon n ne nos notre nous on ont ou où par pas peut pour pourquoi qu quand que quel
        quelle quelles quels qui quoi s sa se ses son sont sur t un une vous y à""",
    "German": """als am an auf aus bei bis das dass dem den der des die ein eine einem einen einer eines es
        für gibt haben hat ich im in ist kann man mit muss nach nicht noch oder sich sie sind um und uns unser
        unsere viel viele vom von vor wann war warum was welche welchem welchen welcher welches wenn wer
        werden wie wir wird wo wurde zu zum zur über""",
    "Italian": """a al alla che chi ci come con cosa da dei del della di dove e gli ha i il in l la le lo nel
        nella non per perché qual quale quali quando quanto si sono su un una è""",
    "Portuguese": """a ao as com como da das de do dos e em foi na no nos não o onde os para por qual quais
        quando quanto que quem se são tem um uma é""",
    "Russian": """а бы был была были было в во где да для до его ее если есть же за и из или их к как какая
        какие каким какого какое какой когда кто ли мы на нас наш не но о об от по почему при с сколько со то
        у чем что это я""",
    "Spanish": """a al como con cuál cuáles cuándo cuánto cuántos cómo de del dónde el en es está están hay la
        las lo los no nos nuestro o para por puede que quién qué se son su sus tiene un una y""",
}
_BY_LANGUAGE = [frozenset(words.split()) for words in _FUNCTION_WORDS.values()]
_ANY = frozenset().union(*_BY_LANGUAGE) - FUNCTION_WORDS
# Particles and question words of Chinese, and Japanese endings, which are written in hiragana.
_PARTICLES = re.compile("什么|什麼|怎么|怎麼|多少|[的了是在吗嗎呢吧把被和哪谁誰何]|[\u3041-\u3096]+")
_WORD = re.compile(r"[^\W\d_]+")
_LETTER_BEYOND_LATIN = re.compile(r"[^\W\d_\u0000-\u024f]")


def foreign_filler(text: str) -> set[str] | None:
    """None if a text seems to be English; otherwise those of its words that are function words."""
    words = _WORD.findall(normalized(text).casefold())
    if text.isascii() and _ANY.isdisjoint(words):
        return None
    if text.isascii():  # then single letters are more often names or options than words
        words = [word for word in words if len(word) > 1]
    filler = max(([word for word in words if word in known] for known in _BY_LANGUAGE), key=len)
    unusual = sum(not word.isascii() and word not in filler for word in words)
    unspaced = len(_LETTER_BEYOND_LATIN.findall(text)) // 4
    if len(filler) + max(unusual, unspaced) <= sum(word in FUNCTION_WORDS for word in words):
        return None
    return {*filler, *_PARTICLES.findall(text)}
