"""The shipped alert rules, as Prometheus evaluates them: each fault fires its own alerts, and no others."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RULES = ROOT / "examples" / "alerts.yml"
HOURS = 8
STEPS = HOURS * 60
YEAR = 365 * 86400

HEALTHY = {
    "up": 1,
    "hasched_ready": 1,
    "hasched_is_leader": 1,
    "hasched_damaged": 0,
    "hasched_state_mismatch": 0,
    "hasched_log_lost": 0,
    "hasched_backup_overdue": 0,
    "hasched_leader_changes_total": 3,
    "hasched_scheduler_synced": 1,
    "hasched_scheduler_restarts_total": 1,
    "hasched_disk_free_bytes": 50,
    "hasched_disk_size_bytes": 100,
    "hasched_certificate_expiry_timestamp_seconds": YEAR,
    "hasched_worker_certificate_expiry_timestamp_seconds": YEAR,
    "hasched_receivers_failing": 0,
    "hasched_notices_waiting": 2,
    "hasched_member_up member=c2": 1,
    "hasched_member_lag_entries member=c2": 10,
    "hasched_member_clock_skew_seconds member=c2": 0.1,
    "hasched_http_requests_total status=429": 7,
    "hasched_workers state=up": 198,
    "hasched_workers state=drained": 2,
    "hasched_workers state=silent": 0,
    "hasched_workers state=lost": 0,
    "hasched_jobs state=pending": 5000,
    "hasched_jobs state=running": 800,
    "hasched_jobs state=done": 100,
}
"""A busy cluster with a long queue, and two workers under repair. A text is a series in promtool's notation."""
IDLE = {"hasched_jobs state=running": 0}
CASES = {
    "healthy": ({}, ""),
    "short jobs that no scrape sees running": (IDLE | {"hasched_jobs state=done": f"0+500x{STEPS}"}, ""),
    "nothing to do": (IDLE | {"hasched_jobs state=pending": 0}, ""),
    "no leader": ({"hasched_is_leader": 0}, "NoLeader"),
    "no answer": (dict.fromkeys(HEALTHY, "_") | {"up": 0}, "NoLeader ControllerDown"),
    "not ready": ({"hasched_ready": 0}, "ControllerDown"),
    "cut off": ({"hasched_member_up member=c2": 0}, "ControllerCutOff"),
    "elections": ({"hasched_leader_changes_total": f"0+1x{STEPS}"}, "FrequentElections"),
    "lag": ({"hasched_member_lag_entries member=c2": 6000}, "ReplicationLag"),
    "scheduler": ({"hasched_scheduler_restarts_total": f"0+1x{STEPS}"}, "SchedulerFailing"),
    "disk": ({"hasched_disk_free_bytes": 9}, "DiskFilling"),
    "damage": ({"hasched_damaged": 1}, "SnapshotDamaged"),
    "replicas differ": ({"hasched_state_mismatch": 1}, "ReplicasDiffer"),
    "log lost": ({"hasched_log_lost": 1}, "LogLost"),
    "backups": ({"hasched_backup_overdue": 1}, "BackupOverdue"),
    "a worker is lost": ({"hasched_workers state=lost": 1}, "WorkersOutOfReach"),
    "all are drained": (
        IDLE | {"hasched_workers state=up": 0, "hasched_workers state=drained": 200},
        "NoWorkerUp WorkersDrained JobsStuck",
    ),
    "none has joined": ({"hasched_workers state=up": 0, "hasched_workers state=drained": 0}, "NoWorkerUp"),
    "many are drained": ({"hasched_workers state=drained": 30}, "WorkersDrained"),
    "nothing starts": (IDLE, "JobsStuck"),
    "the queue grows": ({"hasched_jobs state=pending": f"1000+10x{STEPS}"}, "JobsPilingUp"),
    "skew": ({"hasched_member_clock_skew_seconds member=c2": -6}, "ClockSkew"),
    "a controller's certificate": ({"hasched_certificate_expiry_timestamp_seconds": 86400}, "CertificateExpiring"),
    "a worker's certificate": ({"hasched_worker_certificate_expiry_timestamp_seconds": 86400}, "CertificateExpiring"),
    "overload": ({"hasched_http_requests_total status=429": f"0+120x{STEPS}"}, "SheddingLoad"),
    "a receiver": ({"hasched_receivers_failing": 1}, "NotificationsStuck"),
}


def series(key, values):
    name, *labels = key.split()
    pairs = (label.split("=") for label in ("job=hasched", "instance=c1", *labels))
    text = values if isinstance(values, str) else f"{values}+0x{STEPS}"
    return {"series": name + "{" + ",".join(f'{label}="{value}"' for label, value in pairs) + "}", "values": text}


def unit_test(name, changes, alerts):
    firing = [{"labels": f'{{alertname="Hasched{alert}"}}', "value": 1} for alert in alerts.split()]
    query = 'max by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "name": name,
        "interval": "1m",
        "input_series": [series(*each) for each in (HEALTHY | changes).items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{HOURS}h", "exp_samples": firing}],
    }


def test_every_alert_has_a_case_and_every_metric_is_one_that_controllers_give():
    text = RULES.read_text()
    assert set(re.findall(r"alert: Hasched(\w+)", text)) == {
        name for _, names in CASES.values() for name in names.split()
    }
    source = (ROOT / "hasched" / "controller" / "api" / "metrics.py").read_text()
    given = set(re.findall(r'"(?:hasched_)?(\w+)"', source))
    assert {name.removesuffix("_total") for name in re.findall(r"\bhasched_(\w+)", text)} <= given


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which comes with Prometheus")
def test_each_fault_fires_its_alerts_and_no_others(tmp_path):
    tests = [unit_test(name, *case) for name, case in CASES.items()]
    file = tmp_path / "tests.yml"
    file.write_text(json.dumps({"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
