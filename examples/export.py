"""Writes model.onnx, a tiny click model for the example shop. It stands in for your trainer's export.

Its weights are made up: users like their favourite category, high ratings and low prices, and click more at night.
"""

import onnx

MODEL = """
<ir_version: 9, opset_import: ["": 17]>
clicks (int64[N] category, int64[N] favourite, float[N] rating, float[N] price, float[N] hour) => (float[N] ctr)
<float[1] for_match = {1.2}, float[1] for_rating = {0.5}, float[1] for_price = {-0.01}, float[1] for_hour = {0.02},
 float[1] bias = {-5}>
{
    same = Equal(category, favourite)
    match = Cast<to = 1>(same)
    a = Mul(match, for_match)
    b = Mul(rating, for_rating)
    c = Mul(price, for_price)
    d = Mul(hour, for_hour)
    logit = Sum(a, b, c, d, bias)
    ctr = Sigmoid(logit)
}
"""

onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
