"""Whether two names or paths stand for the same base model. Its shapes alone cannot tell."""

import os
import re
from pathlib import Path

# A mirror or a quantized copy adds such words to the name of the model that it holds.
_PACKAGING = re.compile(
    r"gguf|awq|gptq|bnb|unsloth|hf|meta|dynamic|(mx|nv)?fp\d+|b?f(16|32)|int\d|\dbit|w\da\d+"
)
_GGUF_ENDING = re.compile(r"([-_.](ud-)?i?q\d\w*)?(-\d{5}-of-\d{5})?([-_.]gguf)?$")


def is_same_model(first: str, second: str) -> bool:
    if os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second):
        return True
    return _words(first) == _words(second)


def _words(model: str) -> list[str]:
    path = os.path.expanduser(model)
    name = os.path.abspath(path) if os.path.exists(path) else re.sub(r":[\w.-]+$", "", model)
    parts = Path(name.replace("\\", "/").lower()).parts or ("",)
    cached = [part for part in parts if part.startswith("models--")]
    name = _GGUF_ENDING.sub("", cached[-1].rpartition("--")[2] if cached else parts[-1])
    return [word for word in re.split(r"[-_. ]+", name) if not _PACKAGING.fullmatch(word)]
