"""Tables of what fleetview knows: components, metrics, causes, Xids and toolkits."""
