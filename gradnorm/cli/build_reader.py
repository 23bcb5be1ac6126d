"""`gradnorm build-reader`: compiles the linked reader, as after an upgrade of torch."""

import subprocess
import sys

from .. import reader


def run() -> int:
    try:
        reader.build.build(reader.build.HERE)
        reader.use(reader.LINKED)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, OSError) else "the compiler failed"
        print(f"gradnorm build-reader: {cause}. gradnorm works without it.", file=sys.stderr)
        return 1
    print(reader.describe())
    return 0
