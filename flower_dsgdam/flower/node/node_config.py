"""The keys of a SuperNode's `--node-config`."""

from pydantic import ConfigDict

from flower_dsgdam.config.options import CoercedStr, StrictModel
from flower_dsgdam.errors import InputError
from flower_dsgdam.runtime.address import LOOPBACK, PEER_PORT, Address


class NodeConfig(StrictModel):
    """Unknown keys are ignored, because the user's app may define its own."""

    model_config = ConfigDict(extra="ignore")

    name: CoercedStr | None = None
    address: CoercedStr | None = None
    """The address that neighbors connect to. Without one, this node only connects outward."""
    listen: CoercedStr | None = None
    data: CoercedStr | None = None
    test: CoercedStr | None = None
    device: str | None = None
    partition_id: int | None = None
    num_partitions: int | None = None

    def get_advertised_address(self) -> str | None:
        if not self.address:
            return None
        if (address := Address.parse(self.address)).is_wildcard:
            raise InputError(
                f"address must not be a wildcard, got {address}; set listen to that value, and "
                "address to this machine's host name or IP address."
            )
        return str(address)

    def get_bind_address(self) -> str:
        if self.listen:
            port = Address.parse(self.address).port if self.address else PEER_PORT
            return str(Address.parse(self.listen, port))
        return (
            str(Address.parse(self.address).to_bind_address()) if self.address else f"{LOOPBACK}:0"
        )

    def to_options(self) -> dict[str, str]:
        """The run options that this node overrides."""
        overrides = {"data": self.data, "test": self.test, "device": self.device}
        return {key: value for key, value in overrides.items() if value}
