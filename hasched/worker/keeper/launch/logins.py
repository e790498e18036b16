"""Scripts that run in a login's environment, and still find the Slurm commands. No I/O.

A login's profile sets `PATH` afresh, so the folder of the commands has to be put back after it. For `--export=NONE`,
Slurm runs the user's login shell and gives the script its variables; so does `_PROFILE`, which then becomes the script.
"""

import os
import re

from hasched.model.given import COMMANDS_VARIABLE, PROFILE_VARIABLE

Env = dict[bytes, bytes]

_COMMANDS, _WANTED = COMMANDS_VARIABLE.encode(), PROFILE_VARIABLE.encode()
_SHELLS = (b"bash", b"sh", b"dash", b"zsh", b"ksh")
_LOGIN_FLAG = re.compile(rb"(^|\s)(-[a-z]*l[a-z]*|--login)(\s|$)")
_RESETS_PATH = re.compile(rb"/etc/profile\b(?!\.d)|\bbash\s+(-[a-z]*l|--login)")
_MINDS_SOURCING = re.compile(rb"\(\s*return\b|FUNCNAME\[[@*]\]|BASH_LINENO|ZSH_EVAL_CONTEXT")
"""A script that asks whether it is read by `.` would do nothing, so it is left to `fallbacks`."""
_RESTORE = b'PATH=$HASCHED_COMMANDS:$PATH; export PATH; . "$0"'
_NOT_FOUND = rb"""() { [ -x "$HASCHED_COMMANDS/$1" ] && exec "$HASCHED_COMMANDS/$@"
echo "$0: $1: command not found" >&2; return 127; }"""

# The marks set the variables apart from what a profile prints, and from a daemon of its that keeps the pipe open.
_PROFILE = rb"""
_weak=" $1 " _own=$'\n'$(compgen -e)$'\n' _path=$PATH _seen=; shift
while IFS= read -r -d '' -t 120 _pair; do
    _name=${_pair%%=*}
    case $_seen:$_pair in
    :hasched-begin) _seen=1 ;;
    :*) ;;
    1:hasched-end) _seen=2; break ;;
    1:BASH_FUNC_*%%=*) _name=${_name:10:-2}; eval "function $_name ${_pair#*=}" && export -f "$_name" ;;
    1:PWD=* | 1:OLDPWD=* | 1:SHLVL=* | 1:_=*) ;;
    *) [[ $_weak = *" $_name "* || $_own != *$'\n'"$_name"$'\n'* ]] && export "$_pair" ;;
    esac 2>/dev/null
done < <(cd ~ 2>/dev/null; exec -l "${SHELL:-/bin/sh}" -c \
    '/usr/bin/printf "\0hasched-begin\0"; /usr/bin/env -0; /usr/bin/printf "hasched-end\0"' </dev/null 2>/dev/null)
[[ $_seen = 2 ]] || echo "hasched: the login shell $SHELL gave no environment, so the job has a minimal one" >&2
[[ $PATH = "$_path" ]] || export PATH=${HASCHED_COMMANDS:+$HASCHED_COMMANDS:}$PATH:$_path
exec "$@"
"""


def script_command(interpreter: list[bytes], path: bytes, script: bytes, env: Env) -> list[bytes]:
    """What goes before the script's arguments. A login shell reads its profile first, and then the script by `.`."""
    words = b" ".join(interpreter).split()
    if os.path.basename(words[0]) == b"env":
        words = [word for word in words[1:] if word != b"-S"] or words
    is_login = os.path.basename(words[0]) in _SHELLS and _LOGIN_FLAG.search(b" ".join(words[1:]))
    if is_login and _COMMANDS in env and not _MINDS_SOURCING.search(script):
        return [*words, b"-c", _RESTORE, path]
    return [*interpreter, path]


def fallbacks(script: bytes, env: Env) -> Env:
    """For a bash script that reads the profile itself, after which nothing of ours runs."""
    resets = _COMMANDS in env and _RESETS_PATH.search(script)
    return {b"BASH_FUNC_command_not_found_handle%%": _NOT_FOUND} if resets else {}


def with_profile(argv: list[bytes], env: Env, bash: bytes) -> list[bytes]:
    """Takes the wish out of `env`. The job's own variables go before the login's, except those that the wish names."""
    weak = env.pop(_WANTED, None)
    return argv if weak is None or not bash.endswith(b"bash") else [bash, b"-c", _PROFILE, b"hasched", weak, *argv]
