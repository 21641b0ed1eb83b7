from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Packet(_message.Message):
    __slots__ = ("handshake", "received_count", "link_state_update", "chunk")
    HANDSHAKE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_COUNT_FIELD_NUMBER: _ClassVar[int]
    LINK_STATE_UPDATE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    handshake: Handshake
    received_count: int
    link_state_update: LinkStateUpdate
    chunk: Chunk
    def __init__(self, handshake: _Optional[_Union[Handshake, _Mapping]] = ..., received_count: _Optional[int] = ..., link_state_update: _Optional[_Union[LinkStateUpdate, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ...) -> None: ...

class Handshake(_message.Message):
    __slots__ = ("protocol_version", "name", "config", "session_id", "received_count", "incarnation", "sequence_number", "shutting_down")
    class ConfigEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_COUNT_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    SHUTTING_DOWN_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    name: str
    config: _containers.ScalarMap[str, str]
    session_id: int
    received_count: int
    incarnation: int
    sequence_number: int
    shutting_down: bool
    def __init__(self, protocol_version: _Optional[int] = ..., name: _Optional[str] = ..., config: _Optional[_Mapping[str, str]] = ..., session_id: _Optional[int] = ..., received_count: _Optional[int] = ..., incarnation: _Optional[int] = ..., sequence_number: _Optional[int] = ..., shutting_down: _Optional[bool] = ...) -> None: ...

class LinkStateUpdate(_message.Message):
    __slots__ = ("advertisements",)
    ADVERTISEMENTS_FIELD_NUMBER: _ClassVar[int]
    advertisements: _containers.RepeatedCompositeFieldContainer[Advertisement]
    def __init__(self, advertisements: _Optional[_Iterable[_Union[Advertisement, _Mapping]]] = ...) -> None: ...

class Advertisement(_message.Message):
    __slots__ = ("name", "version", "neighbors", "state")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTIVE: _ClassVar[Advertisement.State]
        STOPPED: _ClassVar[Advertisement.State]
        FINISHED: _ClassVar[Advertisement.State]
    ACTIVE: Advertisement.State
    STOPPED: Advertisement.State
    FINISHED: Advertisement.State
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    neighbors: _containers.RepeatedScalarFieldContainer[str]
    state: Advertisement.State
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., neighbors: _Optional[_Iterable[str]] = ..., state: _Optional[_Union[Advertisement.State, str]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("generation", "frame_index", "frame_bytes", "offset", "sync_step", "data")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    FRAME_INDEX_FIELD_NUMBER: _ClassVar[int]
    FRAME_BYTES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SYNC_STEP_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    generation: int
    frame_index: int
    frame_bytes: int
    offset: int
    sync_step: int
    data: bytes
    def __init__(self, generation: _Optional[int] = ..., frame_index: _Optional[int] = ..., frame_bytes: _Optional[int] = ..., offset: _Optional[int] = ..., sync_step: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...
