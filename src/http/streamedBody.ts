import * as HttpBody from "@effect/platform/HttpBody"
import * as HttpServerRequest from "@effect/platform/HttpServerRequest"
import * as HttpServerResponse from "@effect/platform/HttpServerResponse"
import { Cause, Chunk, Effect, Option, Scope, Stream } from "effect"

/** Node's server ends the response in good order after a failure, so that half a body looks like all of it. */
const cutConnection = (request: Option.Option<HttpServerRequest.HttpServerRequest>): void =>
  (Option.getOrUndefined(request)?.source as { socket?: { destroy(): void } } | undefined)?.socket?.destroy()

/**
 * Runs a streamed body as far as its first chunk, so that a failure to start comes while the status can still be
 * chosen. Any other value passes through.
 */
export const beginBody = <A>(value: A): Effect.Effect<A> => {
  if (!HttpServerResponse.isServerResponse(value) || value.body._tag !== "Stream") return Effect.succeed(value)
  const { stream, contentType, contentLength } = value.body
  return Effect.gen(function* () {
    const request = yield* Effect.serviceOption(HttpServerRequest.HttpServerRequest)
    const scope = yield* Effect.serviceOption(Scope.Scope)
    const respondWith = (body: Stream.Stream<Uint8Array, unknown>): A => {
      const guarded = Stream.tapErrorCause(body, () => Effect.sync(() => cutConnection(request)))
      return HttpServerResponse.setBody(value, HttpBody.stream(guarded, contentType, contentLength)) as A
    }
    // The first event may be a long time coming, and a client waits for the headers.
    if (Option.isNone(scope) || contentType.startsWith("text/event-stream")) return respondWith(stream)
    const pull = yield* Scope.extend(Stream.toPull(stream), scope.value)
    const first = yield* Effect.catchAll(Effect.interruptible(pull), (end) =>
      Option.isNone(end) ? Effect.succeed(undefined) : Effect.failCause(Cause.die(end.value))
    )
    const rest = first ? Stream.repeatEffectChunkOption(pull) : Stream.empty
    return respondWith(Stream.concat(Stream.fromChunk(first ?? Chunk.empty()), rest))
  })
}
