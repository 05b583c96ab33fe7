"""The launcher and `patch_torch`.

Under `python -m asyncobj` this is imported while the current folder still comes first on the path,
where a user's file could stand in for any module that has not been loaded yet.
"""

import os
import sys

# Python keeps the program's name at this place of its own command line, just before the arguments.
_at = max(len(sys.orig_argv) - len(sys.argv), 0)
_name = os.path.basename("".join(sys.orig_argv[_at : _at + 1]))
_is_module = sys.argv[:1] == ["-m"] and _name in ("asyncobj", "-masyncobj")
_is_command = (
    _name == "asyncobj" and sys.argv[0] == sys.orig_argv[_at] and os.path.isfile(sys.argv[0])
)

IS_LAUNCHER = _is_module or _is_command
# What stood between `python` and `asyncobj`. It ends with the letter of the option -m.
PYTHON_OPTIONS = (sys.orig_argv[1:_at] + ["-m"] * _name.startswith("-")) if _is_module else ["-m"]
