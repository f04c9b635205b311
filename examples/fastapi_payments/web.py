"""The HTTP service, with Oarlock's dashboard at /jobs/."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated
from uuid import UUID

import tasks
from database import Base, Payment, Session, engine
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from pydantic import BaseModel, Field
from sqlalchemy.exc import IntegrityError

from oarlock.server import Dashboard, Viewer

ADMIN_PASSWORD = os.environ["ADMIN_PASSWORD"]


class PaymentRequest(BaseModel):
    customer: str = Field(pattern=r"^[\w.@-]{1,100}$")
    cents: int = Field(gt=0, le=10**9)


class PaymentView(PaymentRequest):
    status: str
    detail: str | None


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    Base.metadata.create_all(engine)
    await tasks.app.amigrate()
    yield


api = FastAPI(lifespan=lifespan)


@api.put("/payments/{payment_id}", status_code=202, response_model=PaymentView)
def request_payment(payment_id: UUID, request: PaymentRequest) -> Payment:
    """The client chooses the id, so it can repeat a request whose answer it never got."""
    payment = Payment(id=payment_id, **request.model_dump())
    try:
        with Session.begin() as session:  # the record and its job commit together, or neither does
            session.add(payment)
            tasks.settle.using(tx=session).enqueue(payment_id)
    except IntegrityError:
        payment = show_payment(payment_id)
        if (payment.customer, payment.cents) != (request.customer, request.cents):
            raise HTTPException(409, "another payment has this id") from None
    return payment


@api.get("/payments/{payment_id}", response_model=PaymentView)
def show_payment(payment_id: UUID) -> Payment:
    with Session() as session:
        if payment := session.get(Payment, payment_id):
            return payment
    raise HTTPException(404, "no such payment")


def is_admin(credentials: HTTPBasicCredentials | None) -> bool:
    return credentials is not None and secrets.compare_digest(
        f"{credentials.username}:{credentials.password}".encode(), f"admin:{ADMIN_PASSWORD}".encode()
    )


@api.get("/login", include_in_schema=False)
def log_in(
    credentials: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())], next: str = ""
) -> RedirectResponse:
    if not is_admin(credentials):
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})
    return RedirectResponse(next if next.startswith("/jobs/") else "/jobs/")  # never to another site


async def authorize(scope: dict) -> Viewer | None:
    try:
        return Viewer("admin") if is_admin(await HTTPBasic()(Request(scope))) else None
    except HTTPException:
        return None


api.mount("/jobs", Dashboard(tasks.app, authorize=authorize, login_url="/login"))
