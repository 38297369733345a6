"""Runs and data on S3, and the AWS configuration, against moto's server on loopback."""

import json
import time
from pathlib import Path

import boto3
import numpy as np
import pytest
from botocore.validate import validate_parameters
from helpers import ROOT, cli, started, tiny, tiny_file, wait_until, write_pictures
from packed import class_folders, samples, write_archive, write_parquet
from ruamel.yaml import YAML
from s3_server import s3_server
from smooth_photos import write_photos

from orchestrator import InputError, check, compare, list_cache, list_runs, load_run, resume, submit
from orchestrator.data.cache import load_decoded
from orchestrator.data.shard_decoding import Cluster
from orchestrator.data.sources.kinds import guess_data
from orchestrator.spec.data import DataSpec
from orchestrator.storage import locks
from orchestrator.storage.files import atomic_write, write_text
from orchestrator.storage.locations import files_under, locate, stamp


@pytest.fixture(scope="module", autouse=True)
def s3():
    with s3_server() as client:
        yield client


def test_every_command_works_on_a_run_and_data_on_s3(s3):
    files = write_pictures(Path("my pictures"), 40, "ab")
    for file in files:
        s3.upload_file(str(file), "lab", f"data/{file}")
    spec = tiny({"data": {"source": "folder", "path": "s3://lab/data/my pictures"}})
    run = submit(spec, storage="s3://lab/my runs")
    url = str(run.path)
    assert url.startswith("s3://lab/my runs/run-")
    assert [str(each.path) for each in list_runs("s3://lab/my runs")[0]] == [url]
    assert json.loads(cli("show", url, "--json").stdout) == run.result.model_dump(mode="json")
    run = resume(url, epochs=3)
    assert (len(run.history), run.evaluate()) == (3, run.result.test)
    assert run.report().read_bytes().startswith(b"<!doctype html>")
    assert cli("fetch", url, "--out", "here").returncode == 0
    assert load_run("here").predict(files) == run.predict(files)
    assert compare([url, "here"]).entries[1].is_within_noise
    with pytest.raises(InputError, match="already in use"):
        submit(spec, out=url)

    s3.delete_object(Bucket="lab", Key=f"data/{files[0]}")
    assert sum(map((data := check(spec).data).count, data.class_counts)) == 39


@pytest.mark.parametrize("name", ["a.parquet", "a.tar", "a.zip", "hub/data/train-0.parquet"])
def test_packed_data_on_s3_leaves_only_its_pixels_in_the_cache(s3, name, empty_cache):
    def upload(rows):
        if name.endswith("parquet"):
            write_parquet(name, rows)
        else:
            write_archive(name, samples(rows) if name == "a.tar" else class_folders(rows))
        s3.upload_file(name, "lab", f"packed/{name}")

    top = name.partition("/")[0]
    for count in (12, 15):
        upload(range(count))
        data = DataSpec(source=guess_data(Path(top))["source"], path=f"s3://lab/packed/{top}")
        assert len(load_decoded(data).splits) == count
    assert [each.source for each in list_cache()] == [data.path] * 2
    assert not list(empty_cache.glob("*/*/"))


@pytest.mark.slow
def test_a_search_on_s3_has_one_writer_and_resumes_after_a_kill(s3, monkeypatch):
    tune = {"trials": 6, "space": {"train.optimizer.lr": {"loguniform": [1e-3, 3e-2]}}}
    with started("submit", tiny_file({"tune": tune}), "--out", "s3://lab/search") as process:
        wait_until(lambda: s3.list_objects_v2(Bucket="lab", Prefix="search/run.json")["KeyCount"])
        assert load_run("s3://lab/search").result.status == "running"
        with pytest.raises(InputError, match="running in another process"):
            resume("s3://lab/search", trials=9)
        process.kill()
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 4)
    assert len(resume("s3://lab/search").trials) == 6
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="lab", Prefix="search/")["Contents"]]
    assert len([key for key in keys if key.endswith(".safetensors")]) == 2


def test_a_writer_that_was_taken_over_stops_and_leaves_no_result(s3):
    with started("submit", tiny_file({"train.epochs": 9999}), "--out", "s3://lab/lost") as process:
        wait_until(lambda: s3.list_objects_v2(Bucket="lab", Prefix="lost/history")["KeyCount"])
        lease = json.dumps({"holder": "another", "renewed": 0})
        while process.poll() is None:
            s3.put_object(Bucket="lab", Key="lost/.lock", Body=lease)
            time.sleep(0.1)
        assert "has taken over the run" in " ".join("".join(process.communicate()).split())
    assert process.returncode == 1
    assert not s3.list_objects_v2(Bucket="lab", Prefix="lost/result.json")["KeyCount"]


def test_a_stamp_tells_apart_two_quick_writes_of_one_size():
    for file in (locate("s3://lab/stamps/file"), Path("file")):
        stamps = [stamp(file)]
        for text in "ab":
            write_text(file, text)
            stamps.append(stamp(file))
        assert (stamps[0], len(set(stamps))) == (None, 3)


def test_an_interrupted_write_leaves_the_old_content():
    def write_half(file):
        with atomic_write(file) as draft:
            draft.write_text("ne")
            raise KeyboardInterrupt

    for file in (locate("s3://lab/whole/file"), Path("file")):
        write_text(file, "old")
        with pytest.raises(KeyboardInterrupt):
            write_half(file)
        assert (file.read_bytes(), files_under(file.parent)) == (b"old", ["file"])


def test_a_bucket_that_is_not_there_is_named():
    done = cli("submit", tiny_file(), "--out", "s3://no-such-bucket/run")
    assert done.returncode == 1
    assert (len(done.stderr.splitlines()), "bucket does not exist" in done.stderr) == (1, True)


def test_ray_accepts_cluster_yaml_and_opens_only_ssh(tmp_path, monkeypatch):
    from ray.autoscaler._private.aws.config import bootstrap_aws
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.setenv("HOME", str(tmp_path))
    text = (ROOT / "cluster.yaml").read_text()
    on_spot = YAML(typ="safe").load(
        text.replace("# InstanceMarketOptions", "InstanceMarketOptions")
    )
    validate_config(config := prepare_config(on_spot))
    account = (ROOT / "cluster" / "aws-account.yaml").read_text()
    boto3.client("cloudformation").create_stack(
        StackName="orchestrator", TemplateBody=account, Capabilities=["CAPABILITY_NAMED_IAM"]
    )
    ec2, config = boto3.client("ec2", config["provider"]["region"]), bootstrap_aws(config)

    for name, kind in config["available_node_types"].items():
        node = kind["node_config"]
        assert boto3.client("iam").get_instance_profile(
            InstanceProfileName=node["IamInstanceProfile"]["Name"]
        )
        launch = {key: value for key, value in node.items() if key != "SubnetIds"}
        validate_parameters(
            {**launch, "MinCount": 1, "MaxCount": 1},
            ec2.meta.service_model.operation_model("RunInstances").input_shape,
        )
        (real,) = ec2.describe_instance_types(InstanceTypes=[node["InstanceType"]])["InstanceTypes"]
        assert real["InstanceStorageInfo"]["NvmeSupport"] == "required"
        if name != "head":
            has = {
                "CPU": real["VCpuInfo"]["DefaultVCpus"],
                "GPU": real["GpuInfo"]["Gpus"][0]["Count"],
            }
            assert (kind["resources"], kind["min_workers"]) == (has, 0)
        groups = ec2.describe_security_groups(GroupIds=node["SecurityGroupIds"])["SecurityGroups"]
        rules = (rule for group in groups for rule in group["IpPermissions"] if rule["IpRanges"])
        assert {(rule["FromPort"], rule["ToPort"]) for rule in rules} == {(22, 22)}
    # Ray's defaults would install its nightly build.
    assert "ray-wheels" not in str(config)


def test_a_node_fetches_its_own_pictures_from_s3_and_shards_are_read_there(s3):
    for file in write_photos(Path("photos"), 20):
        s3.upload_file(str(file), "lab", f"compact/{file}")

    data = DataSpec(source="folder", path="photos", cache="compact")
    cluster = Cluster(locate("s3://lab/shards"), lambda tasks: [task.run() for task in tasks])
    remote = load_decoded(
        data.model_copy(update={"path": "s3://lab/compact/photos"}), cluster=cluster
    )
    local, rows = load_decoded(data), np.array([19, 0, 7])
    assert (remote.digest, remote.source_digest) == (local.digest, local.source_digest)
    assert np.array_equal(remote.pool.images[rows], local.pool.images[rows])
    assert not list(remote.folder.glob("*.shard"))
