#!/bin/sh
# Enqueue a job with curl, and wait for its result.
#
#   oarlock serve --dev
#   node examples/http/worker.mjs
#   sh examples/http/enqueue.sh
set -eu

api() {
    path=$1
    shift
    curl --silent --show-error --fail-with-body "${OARLOCK_URL:-http://localhost:8000}/api/v1$path" \
        --header "Authorization: Bearer ${OARLOCK_API_KEY:-dev}" \
        --header "Content-Type: application/json" "$@"
}

# With an Idempotency-Key, a request that curl repeats still makes one job.
created=$(api /jobs --retry 3 --header "Idempotency-Key: greet-$$-$(date +%s)" --data '{
    "task_name": "greet",
    "payload": {"name": "Ada"},
    "config": {"queue": "'"${OARLOCK_QUEUE:-default}"'", "max_retries": 5}
}') || { echo "$created" >&2; exit 1; }
id=$(echo "$created" | sed 's/.*"job_id":"\([^"]*\)".*/\1/')

api "/jobs/$id/result?wait_secs=60"
echo
