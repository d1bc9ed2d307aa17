# Sourced. On an Ascend host: CANN's environment, unless it is already there, and the usual tuning, unless it is set.
for cann in "${CANN_DIR:-}" /usr/local/Ascend/{cann,ascend-toolkit}; do
    if [[ -z "${ASCEND_HOME_PATH:-}" && -n "$cann" && -f "$cann/set_env.sh" ]]; then
        source_cann() { set +u; source "$cann/set_env.sh" || true; set -u; } # It reads unset variables, and "$@".
        source_cann
    fi
done
if [[ -n "${ASCEND_HOME_PATH:-}" ]]; then
    export PYTORCH_NPU_ALLOC_CONF="${PYTORCH_NPU_ALLOC_CONF-expandable_segments:True}" # less fragmentation
    export TASK_QUEUE_ENABLE="${TASK_QUEUE_ENABLE-2}"                                  # launches run further ahead
    export CPU_AFFINITY_CONF="${CPU_AFFINITY_CONF-1}"                                  # each rank keeps to its cores
    export COMBINED_ENABLE="${COMBINED_ENABLE-1}"                                      # faster chains of views
    export ACLNN_CACHE_LIMIT="${ACLNN_CACHE_LIMIT-100000}"                             # room for many shapes
    export HCCL_CONNECT_TIMEOUT="${HCCL_CONNECT_TIMEOUT-1200}"                         # ranks load at different speeds
fi
