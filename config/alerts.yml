# Prometheus alert rules. For each of them, `dunlin doctor` gives the evidence and what to do.
groups:
  - name: dunlin
    rules:
      - alert: DunlinDown
        expr: up{job="dunlin"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The server does not answer."}
      - alert: DunlinActorStuck
        expr: dunlin_mailbox_standstill_seconds > 10
        labels: {severity: critical}
        annotations: {summary: "The actor {{ $labels.actor }} is stuck."}
      - alert: DunlinDiskLow
        expr: dunlin_disk_low == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The server's disk is short of room."}
      - alert: DunlinActorSaturated
        expr: rate(dunlin_mailbox_busy_seconds_total{actor!~"nodes|sessions"}[5m]) > 0.7
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The actor {{ $labels.actor }} is saturated."}
      - alert: DunlinActorRestarted
        expr: increase(dunlin_actor_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The actor {{ $labels.actor }} has panicked."}
      - alert: DunlinCommitsSlow
        expr: histogram_quantile(0.5, rate(dunlin_commit_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Half of all commits take over 100 ms."}
      - alert: DunlinNodesLost
        expr: dunlin_nodes{state="lost"} > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Nodes are lost."}
      - alert: DunlinNodesBenched
        expr: dunlin_nodes{state="benched"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Tasks fail on some nodes that succeed elsewhere."}
      - alert: DunlinStuckTasks
        expr: dunlin_stuck_tasks > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Tasks have left processes that cannot be killed."}
      - alert: DunlinIdleWhileWorkWaits
        expr: dunlin_cpus_used == 0 and ignoring (state) dunlin_tasks{state="waiting"} > 0
        for: 1h
        labels: {severity: info}
        annotations: {summary: "Nothing runs, although tasks wait."}
