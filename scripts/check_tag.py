"""Checks a release tag such as lstm-ops-v0.1.0, and prints what to build as `key=value` lines."""

import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def main(tag: str) -> None:
    folders = {}
    for file in sorted(ROOT.glob("packages/*/pyproject.toml")):
        version = tomllib.loads(file.read_text(encoding="utf-8"))["project"]["version"]
        folders[f"{file.parent.name}-v{version}"] = file.parent
    if tag not in folders:
        sys.exit(f"the tag must name a package and its version, one of {[*folders]}; got {tag!r}")
    print(f"package={folders[tag].relative_to(ROOT).as_posix()}")
    print(f"native={str((folders[tag] / 'csrc').is_dir()).lower()}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: check_tag.py TAG")
    main(sys.argv[1])
