#!/bin/sh
# A program that knows nothing of fleetcontrol. Pause its scope while it runs, and the pages stop coming.
exec fleetcontrol run --grace 5 -- sh -c '
    for page in 1 2 3; do
        echo "crawled page $page"
        sleep 0.2
    done
'
