"""What the writer and the reader of checkpoints agree on."""

import hashlib
import json
import re
from typing import Any

MANIFEST = "param-store.json"
FORMAT = "param-store checkpoint"
FULL, DELTA = 1, 2  # the versions; every release reads a full checkpoint
OWN_FILE = re.compile(r"part-[0-9a-f]{16}-(\d+\.safetensors|manifest|base)")


def digest_of(content: Any) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
