"""What `convert` makes of a task's keys. test_skypilot_scripts.py runs the converted scripts."""

import re

import pytest
import yaml

from supervisor.files.errors import FileError
from supervisor.files.job import load_job
from supervisor.files.skypilot import convert


@pytest.fixture
def converted(write):
    def converted(text, **envs):
        conversion = convert(write(text, "task.yaml"), envs)
        return load_job(write(conversion.text)), "\n".join(conversion.notes)

    return converted


def test_a_typical_managed_job_carries_over(converted, tmp_path):
    job, notes = converted(
        """
        name: bert
        workdir: .
        num_nodes: 2
        resources:
          infra: aws/*/us-east-1a
          accelerators: {A100:8, H100:8}
          cpus: 8+
          memory: 64GB+
          disk_size: 512
          use_spot: true
          max_hourly_cost: 10
          image_id: docker:team/bert:1
          job_recovery: {max_restarts_on_errors: 3, recover_on_exit_codes: [29]}
        envs:
          VERSION: 3.10
          BUCKET: corpus
          MODEL:
          SKYPILOT_DOCKER_USERNAME: me
          SKYPILOT_DOCKER_PASSWORD: hunter2
          SKYPILOT_DOCKER_SERVER: registry.example.com
        secrets: {HF_TOKEN: hunter2}
        file_mounts:
          /data: s3://${BUCKET}/v2
          ~/sky_workdir/conf.yaml: task.yaml
          /models: {name: weights, store: gcs}
          /checkpoint: {name: my-bucket, mode: MOUNT}
        run: python train.py --output_dir /checkpoint/$SKYPILOT_TASK_ID
        """,
        MODEL="7b",
    )
    assert (job.name, job.workdir, job.num_nodes.min) == ("bert", str(tmp_path), 2)
    assert job.resources.model_dump(mode="json", exclude_defaults=True) == {
        "accelerators": ["A100:8", "H100:8"],
        "cpus": 8,
        "memory": 64,
        "disk_size": 512,
        "infra": ["aws/us-east-1/us-east-1a"],
        "max_hourly_cost": 20,
    }
    policy = job.policy
    assert (policy.market, policy.max_failures, policy.retry_on_exit_codes) == ("spot", 3, (29,))
    assert (job.container.image, job.container.username) == (
        "registry.example.com/team/bert:1",
        "me",
    )
    assert job.envs == {"VERSION": "3.10", "BUCKET": "corpus", "MODEL": "7b"}
    assert job.secrets == ("HF_TOKEN", "SKYPILOT_DOCKER_PASSWORD")
    assert job.file_mounts == {
        "/data": "s3://corpus/v2",
        "conf.yaml": str(tmp_path / "task.yaml"),
        "/models": "gs://weights",
    }
    assert job.checkpoint.dir == "/checkpoint"
    assert job.run.endswith("python train.py --output_dir /checkpoint/$SKYPILOT_TASK_ID")
    assert "is now checkpoint.dir" in notes
    assert "checkpoint.dir is not shared" in notes
    assert "hunter2" not in notes + (tmp_path / "job.yaml").read_text()


def test_use_spot_defaults_to_false_and_a_null_env_stays_required(converted):
    job, notes = converted("run: x")
    assert job.policy.market == "on-demand"
    assert "policy.market: spot" in notes
    with pytest.raises(FileError, match=r"envs\.A: has no value"):
        converted("run: x\nenvs: {A: null}")


@pytest.mark.parametrize(
    ("mounts", "folder"),
    [
        ("file_mounts: {/ckpt/: {name: b}}", "/ckpt"),
        ("file_mounts: {/results: {source: 'r2://b', mode: MOUNT_CACHED}}", "/results"),
        ("file_mounts: {/output: {name: b}, ~/checkpoints: {source: 's3://b'}}", "~/checkpoints"),
        ("file_mounts: {/outputs: {name: a}, /bucket: {name: my-checkpoints}}", "/bucket"),
        ("file_mounts: {/data: {name: a}, /notebook: {name: $B}}\nenvs: {B: ''}", "/notebook"),
        ("file_mounts: {$HOME/ckpt: {source: '${B}'}}\nenvs: {B: ''}", "~/ckpt"),
        ("file_mounts: {~/sky_workdir/runs: {name: b}}\nsetup: mkdir runs/a", "runs"),
        ("volumes: {/mnt/checkpoints: my-volume}", "/mnt/checkpoints"),
        ("file_mounts: {/ckpt: 's3://b', /output: {source: task.yaml}}", None),
        ("file_mounts: {/weights: {source: 's3://b'}}", None),
    ],
)
def test_the_mount_that_is_saved_in_becomes_checkpoint_dir(converted, mounts, folder):
    job, notes = converted(f"run: x\n{mounts}")
    assert job.checkpoint.dir == folder
    assert ("an eviction starts it over" in notes) == (folder is None)


@pytest.mark.parametrize("value", ["''", "null"])
@pytest.mark.parametrize("source", ["${B}", "s3://$B/v2"])
def test_a_source_that_waits_for_a_variable_is_left_out_until_it_is_given(write, value, source):
    task = write(f"run: x\nenvs: {{B: {value}}}\nfile_mounts: {{/data: {{source: '{source}'}}}}")
    without = convert(task)
    assert "file_mounts" not in yaml.safe_load(without.text)
    assert "convert again with --env B=VALUE" in "\n".join(without.notes)
    given = "s3://corpus/v2" if source == "${B}" else "corpus"
    job = yaml.safe_load(convert(task, {"B": given}).text)
    assert (job["file_mounts"], job["envs"]) == ({"/data": "s3://corpus/v2"}, {"B": given})


def test_a_secret_fills_in_no_path_and_is_never_written(write):
    task = write("run: x\nsecrets: {T: hunter2}\nworkdir: {url: 'https://$T@example.com/r.git'}")
    assert "hunter2" not in repr(convert(task))
    assert "hunter3" not in repr(convert(task, {"T": "hunter3"}))


def test_an_unquoted_boolean_is_passed_as_skypilot_passes_it(converted):
    job, notes = converted("run: x\nenvs: {A: true, B: 'true', C: off, D: yes}", D="yes")
    assert job.envs == {"A": "True", "B": "true", "C": "False", "D": "yes"}
    assert "'A' became True" in notes


@pytest.mark.parametrize(
    ("resources", "gpus", "named"),
    [
        ("accelerators: H100-SXM:8", "H100:8", "is called H100 here"),
        ("accelerators: A100_SXM4_80GB", "A100-80GB:1", "is called A100-80GB"),
        ("accelerators: {nvidia-a100-40gb: 2}", "A100:2", "is called A100 here"),
        ("accelerators: RTX4090:1", "RTX4090:1 L4:1 A10G:1", "added L4:1 and A10G:1"),
        ("accelerators: RTX6000-Ada:4", "RTX6000ADA:4 L40S:4", "added L40S:4"),
        ("accelerators: [RTX4090, H100]", "RTX4090:1 H100:1", "not known to be sold"),
        ("accelerators: [RTX3090, L4]", "RTX3090:1 L4:1", "if resources.infra names vast"),
        ("accelerators: RTX4090, infra: vast", "RTX4090:1", "a host can read its machine"),
        ("accelerators: RTXPRO6000WS, infra: vast", "RTXPRO6000:1", "is called RTXPRO6000"),
        ("infra: vast, instance_type: 2x-RTX_3090-32-65536", "RTX3090:2", "type's name"),
        ("infra: lambda, instance_type: gpu_8x_a100_80gb_sxm4", "A100-80GB:8", "type's name"),
        ("infra: nebius, instance_type: gpu-h100-sxm_8gpu-128vcpu-1600gb", "H100:8", "type's name"),
        ("infra: runpod, instance_type: 4x_L40S_SECURE", "L40S:4", "type's name"),
        ("accelerators: V100, infra: oci", "V100:1", "Oracle Linux 9"),
        ("accelerators: A10G, infra: gcp", "A10G:1 L4:1", "not known to be sold on gcp"),
        ("accelerators: V100:2", "V100:2 L4:2", "needs a resources.image_id"),
        ("accelerators: V100, image_id: ami-1", "V100:1", "resources.infra is aws"),
        ("accelerators: H200:1", "H200:1", "a machine has 8 of them"),
        ("accelerators: tpu-v4-8", "tpu-v4-8:1", "no pool will fit"),
        ("accelerators: 'nvidia:141GB+:8'", "H200:8 B200:8 B300:8", "that have that memory"),
        ("accelerators: 24GB", "L4:1 A10G:1", "that have that memory"),
    ],
)
def test_gpus_get_our_names_and_the_nearest_that_are_sold(converted, resources, gpus, named):
    job, notes = converted(f"run: x\nresources: {{{resources}}}")
    assert " ".join(map(str, job.resources.accelerators)) == gpus
    assert named in notes


@pytest.mark.parametrize(
    ("resources", "container", "image_id"),
    [
        ("cloud: runpod, image_id: 'team/torch:2.4'", "team/torch:2.4", None),
        ("infra: k8s, image_id: team/torch", "team/torch", None),
        ("infra: vast, image_id: team/torch", "team/torch", None),
        ("infra: vast, image_id: 'docker:nvidia/cuda:12.4.1-base-ubuntu22.04'", None, None),
        ("infra: aws, image_id: 'docker:nvidia/cuda:12.4.1'", "nvidia/cuda:12.4.1", None),
        ("image_id: 'ubuntu:24.04'", "ubuntu:24.04", None),
        ("image_id: {docker: team/torch, us-east-1: ami-1}", "team/torch", "ami-1"),
        ("cloud: nebius, image_id: ubuntu22.04-cuda12", None, None),
        ("cloud: azure, image_id: 'maker:offer:sku:1'", None, "maker:offer:sku:1"),
        ("image_id: projects/p/global/images/i", None, "projects/p/global/images/i"),
        ("cloud: aws, image_id: 123456789012/trainer", None, "123456789012/trainer"),
    ],
)
def test_an_image_is_told_from_a_containers(converted, resources, container, image_id):
    job, _ = converted(f"run: x\nresources: {{{resources}}}")
    assert (job.container and job.container.image, job.resources.image_id) == (container, image_id)


@pytest.mark.parametrize(
    ("resources", "infra"),
    [
        ("infra: vast/Sweden, instance_type: 1x-RTX_4090-32-65536", "vast"),
        ("infra: oci/us-phoenix-1/PHX-AD-2", "oci/us-phoenix-1/us-phoenix-1-ad-2"),
        ("cloud: oci, instance_type: VM.Standard.E4.Flex$_4_16", "oci"),
        ("image_id: ocid1.image.oc1.iad.aaaa", "oci"),
    ],
)
def test_vast_and_oracle_keep_only_the_names_that_mean_something_here(converted, resources, infra):
    ours = converted(f"run: x\nresources: {{{resources}}}")[0].resources
    assert (list(ours.infra), list(ours.instance_type)) == ([infra], [])


@pytest.mark.parametrize(
    ("resources", "sizes"),
    [
        ("", (8, 32, 256)),
        ("cpus: 2+, disk_size: 1_000", (2, 8, 1000)),
        ("cpus: 16, memory: 2x", (16, 32, 256)),
        ("memory: 64+", (0, 64, 256)),
        ("accelerators: L4", (0, 0, 256)),
        ("accelerators: L4, disk_size: 60", (0, 0, 150)),
        ("accelerators: L4, disk_size: 60, image_id: ami-1", (0, 0, 60)),
    ],
)
def test_what_a_task_leaves_open_is_as_large_as_in_skypilot(converted, resources, sizes):
    ours = converted(f"run: x\nresources: {{{resources}}}")[0].resources
    assert (ours.cpus, ours.memory, ours.disk_size) == sizes


@pytest.mark.parametrize(("pin", "gpu"), [("torch==1.8.1", "T4:1"), ("torch==1.8.1+cu111", "L4:1")])
def test_a_stand_in_is_one_that_the_tasks_torch_can_drive(converted, pin, gpu):
    job, _ = converted(f"run: pip install {pin}\nresources: {{accelerators: V100}}")
    assert str(job.resources.accelerators[1]) == gpu


@pytest.mark.parametrize(
    ("mount", "options", "kept", "lost"),
    [
        ("{source: 's3://b'}", "--output_dir=/b/runs --out /big", "/b/runs", []),
        ("{source: 's3://b'}", "--out /b/a/$ID/x --save-dir /b/c", "/b/a", ["/b/c"]),
        ("{source: 's3://b'}", "--out /b/a/scores.json", "/b/a", []),
        ("{source: 's3://b'}", "$OPTIONS", "/b/v1.5", []),
        ("{source: 's3://b'}", "--out /b/scores.json", None, ["/b/scores.json"]),
        ("'s3://b'", "--out /b/runs", None, ["/b/runs"]),
    ],
)
def test_results_in_a_bucket_that_is_read_are_kept_or_named(converted, mount, options, kept, lost):
    job, notes = converted(f"""
        envs: {{OPTIONS: --out /b/v1.5}}
        file_mounts: {{/b: {mount}}}
        run: train --data /b/data {options}
    """)
    assert job.file_mounts == {"/b": "s3://b"}
    assert re.findall("'(.*)' is a link to sky_checkpoint", notes) == ([kept] if kept else [])
    assert re.findall("'(.*)' lies in a copy, and would be lost", notes) == lost


@pytest.mark.parametrize(
    ("gpus", "picked", "kept"),
    [("L4", "1", None), ("L4:4", "3,4", None), ("L4:4", "2,3", "2,3"), ("L4", "", "")],
)
def test_a_card_that_the_machine_will_not_have_is_not_picked(converted, gpus, picked, kept):
    job, notes = converted(f"""
        resources: {{accelerators: "{gpus}"}}
        envs: {{CUDA_VISIBLE_DEVICES: "{picked}"}}
        run: x
    """)
    assert job.envs.get("CUDA_VISIBLE_DEVICES") == kept
    assert ("CUDA_VISIBLE_DEVICES was left out" in notes) == (kept is None)


def test_a_pod_asks_for_no_more_disk_than_the_task_did(converted):
    assert "disk_size" not in converted("run: x\nresources: {infra: k8s}")[1]
    assert converted("run: x\nresources: {infra: k8s, disk_size: 20}")[0].resources.disk_size == 20


def test_a_registrys_user_may_be_given_when_converting(converted):
    task = """
        run: x
        resources: {image_id: "docker:team/a"}
        secrets: [SKYPILOT_DOCKER_USERNAME, SKYPILOT_DOCKER_PASSWORD]
    """
    assert "--env SKYPILOT_DOCKER_USERNAME=NAME" in converted(task)[1]
    job, _ = converted(task, SKYPILOT_DOCKER_USERNAME="me")
    assert (job.container.username, job.secrets) == ("me", ("SKYPILOT_DOCKER_PASSWORD",))


def test_labels_carry_over_where_they_are_valid(converted):
    job, notes = converted("run: x\nresources: {labels: {team: vision, 'a b': c}}")
    assert job.labels == {"team": "vision"}
    assert "'a b' is no valid label" in notes


def test_a_script_with_tabs_and_trailing_spaces_stays_readable(write):
    text = convert(write("run: |\n  a \n  \tb\n  \n  c\n")).text
    assert "run: |\n" in text
    assert yaml.safe_load(text)["run"].endswith("\na \n\tb\n\nc\n")


def test_choices_merge_and_inherit_and_the_widening_is_named(converted):
    job, notes = converted("""
        run: x
        resources:
          accelerators: L4
          use_spot: true
          ordered:
            - {cloud: AWS, region: us-east-1, accelerators: A10G:0.5, disk_size: 100}
            - {zone: us-central1-a, use_spot: false, disk_size: 200}
            - {infra: lambda/mine, accelerators: T4}
    """)
    assert job.resources.infra == ("aws/us-east-1", "gcp/us-central1/us-central1-a")
    assert [str(each) for each in job.resources.accelerators] == ["A10G:1", "L4:1"]
    assert (job.resources.disk_size, job.policy.market) == (200, "spot")
    assert job.policy.on_demand_after is not None
    for words in (
        "order of choices",
        "'lambda'",
        "any mix of their accelerators and infra",
        "rounded",
    ):
        assert words in notes


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        ("resources: {ports: 80}", "resources.ports"),
        ("resources: {any_of: [{labels: {a: b}}]}", "resources.any_of.labels"),
        ("resources: {any_of: [{infra: aws}, {cpus: 4}]}", "resources.infra was left out"),
        ("resources: {cloud: lambda}", "any configured one"),
        ("resources: {spot_recovery: FAILOVER}", "spot_recovery: the strategy 'FAILOVER'"),
        ("resources: {job_recovery: {other: 1}}", "job_recovery.other"),
        ("resources: {memory: 4x}", "'4x' has no counterpart"),
        ("resources: {cpus: 4}", "at least"),
        ("resources: {image_id: {us-east-1: ami-1, us-west-2: ami-2}}", "'ami-1', 'ami-2'"),
        ("resources: {image_id: 'skypilot:gpu-ubuntu-2004'}", "SkyPilot's own"),
        ("workdir: {url: 'https://example.com/r.git'}", "clones it on each new machine"),
        ("workdir: $W\nenvs: {W: ''}", "--env W=VALUE"),
        ("volumes: {/data: corpus}", "volumes: '/data' was left out"),
        ("resources: {cloud: lambda, instance_type: gpu_1x}", "'gpu_1x' is another cloud's"),
        ("resources: {infra: ssh/lab}", "those hosts' folders"),
        ("resources: {infra: k8s}", "providers.kubernetes.volumes"),
        ("resources: {infra: k8s, image_id: team/a}", "Python 3.11 or later on kubernetes"),
        ("setup: add-apt-repository ppa:team/tools", "'ppa:team/tools' must have packages"),
        ("setup: apt install cuda-compat-12-4", "suits an older driver"),
        ("setup: docker run a", "no save signal"),
        ("secrets: {A: ''}", "may not be empty"),
        ("file_mounts: {/d: 'r2://b'}", "'/d' was left out"),
        ("file_mounts: {/data: {name: b}}", "no source to copy"),
        ("file_mounts: {/d: {source: 's3://b'}}", "is not kept"),
        ("file_mounts: {/ckpt: {name: b, persistent: false}}", "/ckpt.persistent"),
        ("file_mounts: {/ckpt: {name: b}}\nsetup: ls /ckpt", "restored only after setup"),
        ("envs: {MASTER_PORT: 1}", "the scripts now export your value"),
        ("envs: {HF_TOKEN: a}", "move it under secrets"),
        ("num_nodes: 2\nsetup: echo $SKYPILOT_SETUP_NODE_RANK", "_NODE_RANK is unset"),
        ("setup: echo $SKYPILOT_CLUSTER_INFO", "SKYPILOT_CLUSTER_INFO has no counterpart"),
        ("setup: cd .. && ls", "above the workdir"),
        ("envs: {A: /home/ubuntu/a}", "scripts run as root"),
        ("setup: ~/sky_templates/ray/start_cluster", "SkyPilot's own folders"),
        ("setup: gsutil cp gs://b/a .", "not your credentials"),
        ("num_nodes: 2\nsetup: mpirun a", "needs SSH between the nodes"),
        pytest.param(f"workdir: {'$A' * 9999}\nenvs: {{A: {'a' * 9999}}}", "too long", id="long"),
        ("setup: sleep infinity", "never ends"),
        ("setup: bash absent.sh", "could not read 'absent.sh'"),
        ("envs: {A: b}\nsetup: echo export A=c >> ~/.bashrc", "A in ~/.bashrc now outranks"),
        ("setup: uv pip install a; uv venv", "no environment is active"),
        ("setup: conda activate a", "uses conda"),
    ],
)
def test_whatever_has_no_counterpart_is_named(converted, lines, named):
    assert named in converted(f"run: x\n{lines}")[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("setup: x", "run: is required"),
        ("run: ' '", "run: is required"),
        pytest.param("run: " + "x" * 100_001, "run: is longer than the limit", id="long"),
        ("name: pipeline\n---\nrun: x", "second YAML document"),
        ("run: x\nresources:\n  use_spot: maybe", "task.yaml:3: resources.use_spot"),
        ("run: x\nresources:\n  accelerators: A100:many", "task.yaml:3: resources.accelerators"),
    ],
)
def test_a_task_that_cannot_become_a_job_is_refused(write, text, message):
    with pytest.raises(FileError, match=message):
        convert(write(text, "task.yaml"))


def test_an_azure_source_keeps_its_storage_account(converted):
    source = "https://mydata.blob.core.windows.net/corpus/v2"
    job, _ = converted(f"run: ls\nfile_mounts: {{/data: {{source: '{source}', mode: COPY}}}}")
    assert job.file_mounts == {"/data": "az://corpus@mydata/v2"}


def test_a_task_for_kubernetes_stays_there_without_its_contexts_name(converted):
    job, notes = converted("run: x\nresources: {infra: k8s/my-context, image_id: python}")
    assert (job.resources.infra, job.container.image) == (("kubernetes",), "python")
    assert "'my-context' was left out" in notes
