#!/bin/sh
# Claude Code as one worker. Takes the arguments of `claude`, as in: claude_code.sh -p "Fix the build"
set -e
settings=$(fleetcontrol claude-hook --settings)
exec claude --settings "$settings" "$@"
