http:
  routers:
    provider:
      entryPoints: [workers]
      rule: PathPrefix(`/`)
      priority: 1
      middlewares: [drop-upgrade, gate, drop-token]
      service: provider
    # A fleetcontrol token in Authorization goes to the gate alone.
    provider-with-token-in-authorization:
      entryPoints: [workers]
      rule: HeaderRegexp(`Authorization`, `(?i)^bearer\s+fc[a-z]_`)
      priority: 2
      middlewares: [drop-upgrade, gate-with-authorization, drop-token, drop-authorization]
      service: provider
    # The gate is asked once for each request, so calls over a WebSocket or a tunnel would go on through a stop.
    websocket-or-tunnel:
      entryPoints: [workers]
      rule: HeaderRegexp(`Upgrade`, `(?i)websocket`) || Method(`CONNECT`)
      priority: 3
      middlewares: [refuse]
      service: noop@internal
    gate:
      entryPoints: [gate]
      rule: Path(`/api/v1/gate`)
      service: fleetcontrol

  middlewares:
    gate:
      forwardAuth:
        address: http://127.0.0.1:8081/api/v1/gate
        authRequestHeaders: [Fleetcontrol-Token]
    gate-with-authorization:
      forwardAuth:
        address: http://127.0.0.1:8081/api/v1/gate
        authRequestHeaders: [Fleetcontrol-Token, Authorization]
    refuse:
      ipAllowList: {sourceRange: [255.255.255.255/32], rejectStatusCode: 426}
    drop-upgrade:
      headers:
        customRequestHeaders: {Upgrade: ""}
    drop-token:
      headers:
        customRequestHeaders: {Fleetcontrol-Token: ""}
    drop-authorization:
      headers:
        customRequestHeaders: {Authorization: ""}

  services:
    provider:
      loadBalancer:
        servers: [{url: "http://127.0.0.1:9000"}]
    fleetcontrol:
      loadBalancer:
        servers: [{url: "http://127.0.0.1:8000"}]
        serversTransport: impatient

  serversTransports:
    impatient:
      forwardingTimeouts: {dialTimeout: 3s, responseHeaderTimeout: 3s}
