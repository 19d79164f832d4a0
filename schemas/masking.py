"""Hides the secrets in a text that nobody has read before it is stored."""

import re

_MASK = "[secret]"

_WHOLE = re.compile(
    "|".join(
        [
            r"-----BEGIN [A-Z ]{0,40}PRIVATE KEY(?: BLOCK)?-----.*?(?:-----END [A-Z ]{0,50}-----|\Z)",
            r"\b(?:gh[pousr]_|github_pat_|glpat-|npm_|hf_|pypi-|xox[abeprs]-|xapp-|whsec_|ntn_)[\w+/=-]{16,}",
            r"\b(?:sk-|[sr]k_(?:live|test)_|AIza|ya29\.|SG\.|dop_v1_|shpat_|gsk_|xai-|GOCSPX-|hvs\.|AGE-SECRET-KEY-)[\w.-]{16,}",
            r"\bacmi_(?:[a-z]+_)?[0-9a-f]{64}",
            r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
            r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON Web Token
            r"(?:(?<=hooks\.slack\.com/services/)|(?<=discord\.com/api/webhooks/))[\w/-]+",
            r"(?<!\d)\d{8,10}:AA[\w-]{30,}",  # a Telegram bot's
            r"(?<=://)[\w-]{20,200}(?=@)",  # a token in place of a user
        ]
    ),
    re.DOTALL,
)
_KEY = r"(?:api|access|account|secret|private)[_ -]?key"
_WORD = rf"(?:password|passwd|passphrase|pwd|secret|token|credentials?|{_KEY})"
# In a variable's name, short words count too, and more may follow: DB_PASS, SECRET_KEY_BASE.
_VARIABLE = r"(?-i:_(?:PASS|KEY|AUTH)|(?:PASSWORD|SECRET|TOKEN)_[A-Z_]{1,30})"
_NAME = rf"(?:{_WORD}|{_VARIABLE})"
# In prose, only what does not look like a word.
_NO_WORD = r"""(?:(?=[^\s"'`]{0,40}[0-9!@#$%^&*])[^\s"'`]{6,}|[a-z_-]{16,})"""
# The first group says that a secret follows, and stays.
_ANNOUNCED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://[^\s/:@]{0,200}:)(?!\d+/)\S{1,500}(?=@)",
        r"(\b(?:Bearer|Authorization: (?:Basic|token)) )[\w.~+/=-]{12,}",
        r"""((?:\s-u|--user)[ =]["']?[^\s:]{1,200}:)(?!\d+\b)[^\s"'`]{4,}""",
        r"(\bmysql\w{0,5} [^\n]{0,200}?(?<= )-p)\S{4,}",
        r"(\bCookie: )[\w-]{1,200}=[^\n\"'`]+",
        r"([?&](?:sig|signature|x-amz-signature|key)=)[\w%+/=-]{12,}",
        rf"""({_NAME}["'`*]{{0,3}} ?[:=] ?["'`]|pass(?:word|phrase) is ["`])[^"'`\n]{{4,}}""",
        rf"""({_NAME}["'`*]{{0,3}}=|(?-i:PASSWORD|SECRET)(?::| =) )[^\s"'`&]{{4,}}""",
        rf"""({_NAME}["'`*]{{0,3}}(?::\**| =| is| \|) ["'`]?|--[a-z-]{{0,20}}{_WORD} ["']?){_NO_WORD}""",
    )
]


def masked(text: str) -> str:
    text = _WHOLE.sub(_MASK, text)
    for pattern in _ANNOUNCED:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text
