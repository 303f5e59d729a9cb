#!/bin/sh
# Claude Code as one worker. Takes the arguments of `claude`, as in: claude_code.sh -p "Fix the build"
exec fleetcontrol claude "$@"
