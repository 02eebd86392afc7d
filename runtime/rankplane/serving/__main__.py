from rankplane.pod.process import run_pod, settings_from_environment
from rankplane.serving.ranker import Ranker

run_pod(settings_from_environment(), Ranker)
