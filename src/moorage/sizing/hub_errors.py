"""Why a model could not be found, and the way out."""

from moorage.spec.findings import Code, InputError, Location, error


def failure(code: Code, message: str, key: str, *fixes: str) -> InputError:
    return InputError(error(code, message, *fixes, location=Location(path=key)))


def explain(cause: BaseException, name: str, revision: str | None, needed: str, key: str) -> InputError:
    from huggingface_hub import errors

    offline = f"or put its {needed} in a folder {name} under MOORAGE_MODEL_PATH"
    match cause:
        case errors.GatedRepoError():
            advice = f"accept its terms on the hub and set HF_TOKEN, {offline}"
            return failure(Code.MODEL_GATED, f"{name} is gated, and this machine has no access to it", key, advice)
        case errors.RevisionNotFoundError():
            advice = "name a branch, tag or commit that it has"
            return failure(Code.MODEL_NOT_FOUND, f"{name} has no revision {revision or 'main'}", "revision", advice)
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            advice = "check the spelling; for a private model, set HF_TOKEN"
            return failure(Code.MODEL_NOT_FOUND, f"{name} is not on the hub, and is not a folder", key, advice)
        case errors.RemoteEntryNotFoundError():
            advice = "name a repository in the transformers format, not GGUF or the like"
            return failure(Code.MODEL_NOT_FOUND, f"{name} has no {needed}", key, advice)
        case errors.OfflineModeIsEnabled():
            message = f"{name} is not a folder or in the cache, and HF_HUB_OFFLINE is set"
            return failure(Code.MODEL_NOT_FOUND, message, key, f"check the spelling, unset HF_HUB_OFFLINE, {offline}")
        case errors.HfHubHTTPError(response=response) if response.status_code in (401, 403):
            message = f"{name} is not on the hub, or not open to this machine (HTTP {response.status_code})"
            return failure(Code.MODEL_NOT_FOUND, message, key, f"check the spelling and HF_TOKEN, {offline}")
        case errors.HfHubHTTPError(response=response):
            reason = f"HTTP {response.status_code}"
        case _:
            # Only the system's own words: the client's may quote an address or a header that holds a secret.
            reason = (
                str(cause) if type(cause) is TimeoutError else getattr(cause, "strerror", None) or type(cause).__name__
            )
    message = f"could not fetch {name} from the hub ({reason})"
    return failure(Code.HUB_UNREACHABLE, message, key, f"check the network, HF_ENDPOINT and HF_HOME, {offline}")
