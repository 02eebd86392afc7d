# Written by `python -m rankplane_cli.shop examples`. The models are fitted to synthetic data.
---
apiVersion: rankplane.dev/v1alpha1
kind: ModelBundle
metadata:
  name: home-two-tower-v1
spec:
  uri: ../shop/bundles/home-two-tower-v1
  sha256: 6d249e12cba2b83f141c86da2b680faaced4e8e4a257223f630d4facc26b8406
  featureVersion: shop-1
  processorVersion: 1
  memoryBytes: 16778753
  offlineMetrics:
    auc: 0.589
---
apiVersion: rankplane.dev/v1alpha1
kind: ModelBundle
metadata:
  name: home-ctr-v1
spec:
  uri: ../shop/bundles/home-ctr-v1
  sha256: 374e08c6c1839be0bb08685176ffed62e82e1fe13b9115a3f1c5b234107d7a26
  featureVersion: shop-1
  processorVersion: 1
  memoryBytes: 16778843
  offlineMetrics:
    auc: 0.659
