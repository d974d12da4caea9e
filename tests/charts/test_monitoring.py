"""The alerts and the dashboard, as the chart renders them, under Prometheus' own promtool."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml
from prometheus_client import REGISTRY

from tests.charts.render import ROOT, of_kind, render
from triton_lora.controller import metrics
from triton_lora.sandbox.install import cache_folder

JOB = "triton-lora/triton-lora-operator"
SWITCHES = ("serviceMonitor", "prometheusRule", "dashboard")
ADAPTER = 'kind="LoraAdapter", namespace="n", name="a"'
POOL = 'kind="TritonPool", namespace="n", name="p"'
RECONCILING = f'triton_lora_condition{{{ADAPTER}, type="Reconciling", reason="%s"}}'
A = {"namespace": "n", "name": "a"}
P = {"namespace": "n", "name": "p"}
ALWAYS, NEVER, RISING = "1x400", "0x400", "0+5x400"
# By alert: the series that set it off, those that must not, the minute, and its labels.
CASES = {
    "OperatorDown": ({"triton_lora_working{}": NEVER}, {"triton_lora_working{}": ALWAYS}, 6, {}),
    "OperatorRestarting": (
        {'process_start_time_seconds{instance="i"}': RISING},
        {'process_start_time_seconds{instance="i"}': "1 1 2x10"},
        6,
        {"instance": "i", "job": JOB},
    ),
    "NamespaceLeftOut": (
        {'triton_lora_namespace_served{namespace="n"}': NEVER},
        {'triton_lora_namespace_served{namespace="n"}': ALWAYS},
        16,
        {"namespace": "n"},
    ),
    "AdapterUnavailable": (
        *(
            {
                f'triton_lora_condition{{{ADAPTER}, type="Available"}}': NEVER,
                'triton_lora_adapter_has_served{namespace="n", name="a"}': has_served,
            }
            for has_served in (ALWAYS, NEVER)
        ),
        3,
        A,
    ),
    "Stalled": (
        {f'triton_lora_condition{{{ADAPTER}, type="Stalled", reason="R"}}': ALWAYS},
        {f'triton_lora_condition{{{ADAPTER}, type="Stalled", reason="R"}}': "1x5 stale"},
        16,
        A | {"kind": "LoraAdapter", "reason": "R"},
    ),
    "RolloutSlow": (
        {
            RECONCILING % "Queued": "1x99 stale",
            RECONCILING % "Building": "_x100 1x99",
        },
        {RECONCILING % "Paused": ALWAYS},
        181,
        A,
    ),
    "PoolNotReady": (
        {f'triton_lora_condition{{{POOL}, type="Ready"}}': NEVER},
        {f'triton_lora_condition{{{ADAPTER}, type="Ready"}}': NEVER},
        16,
        P,
    ),
    "CleanupBlocked": (
        {'triton_lora_pool_cleanup_blocked{namespace="n", name="p"}': ALWAYS},
        {'triton_lora_pool_cleanup_blocked{namespace="n", name="p"}': NEVER},
        361,
        P,
    ),
    "PassesFailing": (
        {'triton_lora_passes_total{kind="BaseModel", result="outage"}': RISING},
        {'triton_lora_passes_total{kind="BaseModel", result="conflict"}': RISING},
        20,
        {"kind": "BaseModel"},
    ),
    "QueueSlow": (
        *(
            {
                'triton_lora_queue_wait_seconds_bucket{le="30.0"}': within_30,
                'triton_lora_queue_wait_seconds_bucket{le="120.0"}': RISING,
                'triton_lora_queue_wait_seconds_bucket{le="+Inf"}': RISING,
            }
            for within_30 in (NEVER, RISING)
        ),
        20,
        {},
    ),
}


def from_debian():
    """conda-forge's prometheus comes without it. Unpacked, which needs no root."""
    program = cache_folder() / "promtool"
    if not program.exists():
        if not shutil.which("apt-get"):
            pytest.skip("promtool is not on PATH")
        program.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache_folder()) as folder:
            apt = ["apt-get", "-qq", f"-oDir::State::Lists={folder}", f"-oDir::Cache={folder}"]
            subprocess.run([*apt, "update"], check=True)
            # Newer releases have it in a package of its own.
            if subprocess.run([*apt, "download", "promtool"], cwd=folder).returncode:
                subprocess.run([*apt, "download", "prometheus"], cwd=folder, check=True)
            subprocess.run(["dpkg-deb", "-x", *Path(folder).glob("*.deb"), folder], check=True)
            Path(folder, "usr/bin/promtool").replace(program)
    return program


@pytest.fixture(scope="module")
def promtool():
    program = shutil.which("promtool") or from_debian()

    def run(*arguments):
        command = [program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def objects():
    return render({"metrics": {each: {"enabled": True} for each in SWITCHES}})


@pytest.fixture
def alerts(objects):
    (group,) = of_kind(objects, "PrometheusRule")[0]["spec"]["groups"]
    return group


@pytest.fixture
def queries(objects):
    (text,) = of_kind(objects, "ConfigMap")[0]["data"].values()
    return [each["expr"] for panel in json.loads(text)["panels"] for each in panel["targets"]]


def written(path, content):
    path.write_text(yaml.safe_dump(content))
    return path


def test_each_alert_fires_for_its_fault_and_not_for_what_resembles_it(promtool, alerts, tmp_path):
    rules = written(tmp_path / "rules.yaml", {"groups": [alerts]})
    promtool("check", "rules", "--lint-fatal", rules)

    tests = []
    for rule in alerts["rules"]:
        fault, harmless, minute, labels = CASES[rule["alert"].removeprefix("TritonLora")]
        summary = re.sub(
            r"{{ \$labels\.(\w+) }}", r"{\1}", rule["annotations"]["summary"]
        ).format_map(labels)
        firing = {"exp_labels": labels | rule["labels"], "exp_annotations": {"summary": summary}}
        for series, expected in ((fault, [firing]), (harmless, [])):
            inputs = [
                {"series": name.replace("{", f'{{job="{JOB}", '), "values": values}
                for name, values in series.items()
            ]
            check = {"alertname": rule["alert"], "eval_time": f"{minute}m", "exp_alerts": expected}
            tests.append({"interval": "1m", "input_series": inputs, "alert_rule_test": [check]})
    suite = {"rule_files": [str(rules)], "tests": tests}
    promtool("test", "rules", written(tmp_path / "tests.yaml", suite))


def test_the_dashboards_queries_parse(promtool, queries, tmp_path):
    rules = [
        {"record": f"query_{number}", "expr": re.sub(r"\$__\w+", "5m", each)}
        for number, each in enumerate(queries)
    ]
    groups = {"groups": [{"name": "dashboard", "rules": rules}]}

    promtool("check", "rules", written(tmp_path / "rules.yaml", groups))


def test_the_scrape_gives_the_job_that_the_alerts_select(objects, alerts):
    (endpoint,) = of_kind(objects, "ServiceMonitor")[0]["spec"]["endpoints"]

    assert endpoint["relabelings"][0]["replacement"] == JOB
    assert {job for e in alerts["rules"] for job in re.findall('job="(.*?)"', e["expr"])} == {JOB}
    assert endpoint["port"] == of_kind(objects, "Service")[0]["spec"]["ports"][0]["name"]


def test_all_that_is_queried_is_exposed_and_all_that_is_exposed_is_documented(alerts, queries):
    assert metrics.OBJECTS
    suffixes = {"counter": "_total", "histogram": "_bucket"}
    exposed = {each.name + suffixes.get(each.type, "") for each in REGISTRY.collect()}
    expressions = " ".join([*queries, *(each["expr"] for each in alerts["rules"])])
    manual = (ROOT / "docs" / "guides" / "operations.md").read_text()

    assert set() < set(re.findall(r"(\w+){", expressions)) <= exposed
    ours = [each.removesuffix("_bucket") for each in exposed if each.startswith("triton_lora_")]
    names = [*ours, *(each["alert"] for each in alerts["rules"])]
    assert [each for each in names if f"`{each}`" not in manual] == []
