"""The console's page and its own data routes."""

from fastapi import APIRouter

router = APIRouter(include_in_schema=False)
