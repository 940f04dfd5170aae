"""`Control` for a submitter, who asks the hub's gateway for what the keeper's login does in the store itself."""

from typing import TYPE_CHECKING

from fedcore.bus.accounts import is_submitter
from fedcore.bus.blobs import Parcel
from fedcore.bus.gateway import GatewayLink, OpenDraft, Share, Steer, Submit
from fedcore.bus.link import Link
from fedcore.bus.messages import Request, Wish
from fedcore.bus.ownership import Rights
from fedcore.bus.runs import Requested
from fedcore.bus.signing import Submitter
from fedcore.errors import InputError
from fedcore.hub.address import Access
from fedcore.hub.control import UPLOAD, Control, encoded_upload, request_for

if TYPE_CHECKING:
    from fedcore.models.classifier import Upload
    from fedcore.spec.experiment import Experiment


class SubmitterControl(Control):
    def __init__(self, link: Link, submitter: Submitter | None, is_patient: bool = False) -> None:
        self._link, self._submitter = GatewayLink(link.connection, is_patient), submitter
        super().__init__(self._link)

    def patient(self) -> "SubmitterControl":
        return SubmitterControl(self._link, self._submitter, is_patient=True)

    async def try_wish(self, requested: Requested, wish: Wish) -> bool:
        return await self._link.call(bool, Steer(name=requested.request.name, sequence=requested.sequence, action=wish))

    async def remove(self, ended: Requested) -> None:
        await self._link.call(bool, Steer(name=ended.request.name, sequence=ended.sequence, action="remove"))

    async def share(self, run: str, submitter: str, rights: Rights) -> None:
        await self._link.call(type(None), Share(run=run, submitter=submitter, rights=rights))

    async def _submit(self, experiment: "Experiment", upload: "Upload | None") -> tuple[Request, Requested | None]:
        if self._submitter is None:
            raise InputError('A run must be signed. Give the file from "fedcore submitter add" as --hub, not a URL.')
        files, name = await encoded_upload(upload) if upload else None, experiment.metadata.name
        parcel = Parcel.of(UPLOAD, files) if files else None
        run = await self._link.call(str, OpenDraft(name=name, upload=parcel))
        if files:
            await self.hub.kept(run).put(UPLOAD, files)
        request = request_for(experiment, run).model_copy(update={"upload": parcel})
        signature = self._submitter.sign(*request.proposal.signed_parts)
        call = Submit(run=run, name=name, experiment=request.experiment, signature=signature)
        return request, await self._link.call(Requested | None, call)  # type: ignore[arg-type]


def control_for(link: Link, access: Access) -> Control:
    """The kind that suits the login. The choice gives no rights: the broker refuses a submitter the other kind."""
    return SubmitterControl(link, access.submitter) if is_submitter(access.login) else Control(link)
