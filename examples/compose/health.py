"""A container's health check: does this endpoint reach a controller that is ready?"""

import sys

from hasched.client.config import ClientConfig
from hasched.client.transport import Transport

config = ClientConfig([sys.argv[1]], ca="/data/ca.pem")
answer = Transport(config).ask(config.endpoints[0], "/readyz", timeout=5.0)
print(answer.body.decode())
sys.exit(answer.status != 200)
