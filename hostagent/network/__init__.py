"""Guest networking: a namespace, a tap and a firewall for each sandbox, behind an uplink."""
