from rankplane.pod.process import run_pod, settings_from_environment
from rankplane.serving.json_api import json_application
from rankplane.serving.ranker import Ranker

run_pod(settings_from_environment(), Ranker, json_application)
