"""Running Stemloop on a cluster: `launch`, `jobs`, `deploy` and `plan`.

`launch` turns a config into a `JobSpec` (build_spec.py) and gives it to a `Target`: ray_jobs.py,
kubernetes/ or azure/. Each node then runs entry.py. The run comes back through the job's log while
it trains (log_sync.py), and as a whole folder once it has ended (local_copy.py).
"""
