"""Azure credentials. DefaultAzureCredential is never used, since it probes the metadata address."""

import logging
import os
from typing import Any

from stemloop.errors import InputError, require

ID_VARS = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID")
SECRET_VARS = ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH")


def sign_in(choice: str) -> Any:
    """The credential for `choice`: "cli", "managed" or "environment"."""
    identity = require("azure.identity", "azure", "Azure")
    if not (sdk_log := logging.getLogger("azure.identity")).handlers:
        sdk_log.addHandler(logging.NullHandler())  # or it prints each failure before we do
    if choice == "cli":
        return identity.AzureCliCredential(process_timeout=30)
    if choice == "managed":
        client = os.environ.get("AZURE_CLIENT_ID") or os.environ.get("DEFAULT_IDENTITY_CLIENT_ID")
        return identity.ManagedIdentityCredential(client_id=client)
    if not all(map(os.environ.get, ID_VARS)) or not any(map(os.environ.get, SECRET_VARS)):
        needed = f"{', '.join(ID_VARS)}, and {' or '.join(SECRET_VARS)}"
        raise InputError(f"the credential `environment` needs {needed}")
    return identity.EnvironmentCredential()
