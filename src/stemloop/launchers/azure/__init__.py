"""Jobs on Azure ML and Microsoft Foundry, and model servers as Azure ML endpoints."""
