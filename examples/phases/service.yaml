# The whole ranking in one call. Two towers score up to 3,000 candidates, the click model scores the best 200 of those
# in stock, and no brand takes more than two of any five places in a row.
#
#   rankplane up -f examples/phases --http-port 8080
#   curl 127.0.0.1:8080/v1/rank -d "{\"userId\": \"u3\", \"itemIds\": [$(seq -s, 0 2999)], \"top\": 10}" | jq -c .order
apiVersion: rankplane.dev/v1alpha1
kind: RankService
metadata: {name: phases}
spec:
  memory: 1Gi
  items: {uri: ../shop/items.parquet, key: item_id}
  stores:
    - {name: users, table: {uri: ../shop/users.parquet, key: user_id}}
  scenes:
    - name: home
      nodes:
        - {name: user, fetch: {store: users, key: "{request.user_id}"}}
        - {name: pre, model: {bundle: home-two-tower-v1}}
        - {name: best, select: {where: item.stock > 0, by: pre.score, top: 200}}
        - {name: ctr, model: {bundle: home-ctr-v1}, candidates: best}
      score: ctr.score
      diversity: [{field: item.brand, max: 2, window: 5}]
