"""Signing in to Azure. Never by the default chain: it probes the machine's metadata address."""

import logging
import os
from typing import Any

from stemloop.errors import InputError, require

PRINCIPAL = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID")
PROOFS = ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH")


def sign_in(choice: str) -> Any:
    identity = require("azure.identity", "azure", "Azure")
    if not (its_log := logging.getLogger("azure.identity")).handlers:
        its_log.addHandler(logging.NullHandler())  # or it prints each failure before we do
    if choice == "cli":
        return identity.AzureCliCredential(process_timeout=30)
    if choice == "managed":
        client = os.environ.get("AZURE_CLIENT_ID") or os.environ.get("DEFAULT_IDENTITY_CLIENT_ID")
        return identity.ManagedIdentityCredential(client_id=client)
    if not all(map(os.environ.get, PRINCIPAL)) or not any(map(os.environ.get, PROOFS)):
        needed = f"{', '.join(PRINCIPAL)}, and {' or '.join(PROOFS)}"
        raise InputError(f"the credential `environment` needs {needed}")
    return identity.EnvironmentCredential()
