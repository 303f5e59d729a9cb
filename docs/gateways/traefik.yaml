# traefik --configfile=traefik.yaml, in the folder that also holds traefik-routes.yaml. Change the addresses in both.

global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  workers:
    address: 127.0.0.1:8080
  # forwardAuth waits 30 seconds for a gate that hangs. So it asks through this entry point, whose route gives up sooner.
  gate:
    address: 127.0.0.1:8081
    forwardedHeaders:
      trustedIPs: [127.0.0.1/32]

providers:
  file:
    filename: traefik-routes.yaml
