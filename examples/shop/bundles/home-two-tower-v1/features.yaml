version: shop-1
features:
- {name: category, op: identity, input: item.category}
- {name: wanted, op: identity, input: user.favourite, default: 11}
