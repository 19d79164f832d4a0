"""Hides the secrets in a text that nobody has read before it is stored."""

import re

_MASK = "[secret]"

_WHOLE = re.compile(
    "|".join(
        [
            r"-----BEGIN [A-Z ]{0,40}PRIVATE KEY(?: BLOCK)?-----.*?(?:-----END [A-Z ]{0,50}-----|\Z)",
            r"\b(?:gh[pousr]_|github_pat_|glpat-|npm_|hf_|pypi-|xox[abeprs]-|xapp-|whsec_|ntn_)[\w+/=-]{16,}",
            r"\b(?:sk-|[sr]k_(?:live|test)_|AIza|ya29\.|SG\.|dop_v1_|shpat_)[\w.-]{16,}",
            r"\bacmi_(?:[a-z]+_)?[0-9a-f]{64}",
            r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
            r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON Web Token
            r"(?<=hooks\.slack\.com/services/)[\w/]+",
        ]
    ),
    re.DOTALL,
)
_NAME = r"(?:password|passwd|passphrase|pwd|secret|token|(?:api|access|secret|private)[_ -]?key)"
# The first group says that a secret follows, and stays.
_ANNOUNCED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)",
        r"(\b(?:Bearer|Authorization: Basic) )[\w.~+/=-]{12,}",
        rf"""({_NAME}["'`*]{{0,3}} ?[:=] ?["'`])[^"'`\n]{{4,}}""",
        rf"""({_NAME}["'`*]{{0,3}}=)[^\s"'`&]{{4,}}""",
        # In prose, only what does not look like a word.
        rf"""({_NAME}["'`*]{{0,3}}(?::| =| is) ["'`]?)(?=[^\s"'`]{{0,40}}[0-9!@#$%^&*])[^\s"'`]{{6,}}""",
    )
]


def masked(text: str) -> str:
    text = _WHOLE.sub(_MASK, text)
    for pattern in _ANNOUNCED:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text
