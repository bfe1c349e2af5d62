# SPDX-License-Identifier: Apache-2.0
"""`kubectl hostler status`, on deployments that run no pod."""

import json
import os
import subprocess
import sysconfig

from hack.testcluster import layout


def test_kubectl_hostler_lists_and_follows_a_fleet(namespace):
    models = [namespace.deploy(name, replicas=0) for name in ("one", "two")]
    for model in models:
        model.wait_until_settled()
    environment = os.environ | layout.client_environment()
    environment["PATH"] = f"{sysconfig.get_path('scripts')}:{environment['PATH']}"
    command = ["kubectl", "hostler", "status", "-n", namespace.name, "--watch", "-o", "json"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as watch:
        try:
            views = ({i["name"]: i["state"] for i in json.loads(line)["items"]} for line in watch.stdout)
            assert next(views) == {"one": "Healthy", "two": "Healthy"}
            models[1].change(paused=True)
            assert {"one": "Healthy", "two": "Paused"} in views
        finally:
            watch.terminate()
    one = json.loads(models[0].hostler("status", "-o", "json"))
    assert [revision["name"] for revision in one["revisions"]] == [one["status"]["targetRevision"]]
