import signal

import grpc
import pytest

from rankplane.contract import ranker_pb2 as pb
from tests.support.certificates import certify
from tests.support.pod import Pod, release
from tests.support.waiting import eventually


def rank(pod, credentials, scene):
    options = [("grpc.ssl_target_name_override", "shop.test"), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.secure_channel(pod.target, credentials, options) as channel:
        call = channel.unary_unary(
            "/rankplane.v1.Ranker/Rank", pb.RankRequest.SerializeToString, pb.RankResponse.FromString
        )
        return call(pb.RankRequest(scene=scene, item_ids=[10]), timeout=60)


def test_groups_answer_for_each_other_over_mutual_tls_that_rotates(tmp_path, items, bundles):
    certificate, key = certify(tmp_path / "tls", "first")
    trusted = grpc.ssl_channel_credentials(certificate, key, certificate)
    tls = {"folder": tmp_path / "tls", "mutual": True, "server_name": "shop.test"}
    scenes = [
        {"name": scene, "nodes": [{"name": "ctr", "model": {"bundle": name}}]}
        for scene, name in (("feed", "v1"), ("search", "v2"))
    ]
    with Pod(tmp_path / "main", tls=tls) as main, Pod(tmp_path / "search", group="search", tls=tls) as search:
        groups = [
            {"name": "", "targets": [main.target]},
            {"name": "search", "targets": [search.target], "scenes": ["search"]},
        ]
        loaded = [
            pod.serve(release(scenes, bundles), items=items, groups=groups).releases[0].bundles
            for pod in (main, search)
        ]
        assert [list(each) for each in loaded] == [["v1"], ["v2"]]
        for pod in (main, search):
            assert [rank(pod, trusted, scene).scores[0] for scene in ("feed", "search")] == pytest.approx([0.01, 0.02])
        with pytest.raises(grpc.RpcError):
            rank(main, grpc.ssl_channel_credentials(certificate), "feed")

        certificate, key = certify(tmp_path / "tls", "second")
        with pytest.raises(grpc.RpcError):
            rank(main, trusted, "feed")
        trusted = grpc.ssl_channel_credentials(certificate, key, certificate)
        main.assign()
        assert rank(main, trusted, "search").scores == pytest.approx([0.02])

        search.stop(signal.SIGKILL)
        assert rank(main, trusted, "search").provenance.degradation == pb.DEGRADATION_DEFAULT_SCORES
        assert rank(main, trusted, "feed").scores == pytest.approx([0.01])
        search.start()
        eventually(lambda: not rank(main, trusted, "search").provenance.degradation, "the group to come back")
