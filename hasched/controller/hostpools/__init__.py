"""Starts and stops the hosts of pools, on the leader.

`policy` says what is to become of each host, and touches nothing. `scaler` asks the scheduler which hosts are needed,
commits each step, and only then has `commands` run the site's command for it.
"""
