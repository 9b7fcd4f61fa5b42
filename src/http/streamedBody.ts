import { Effect, Option, Scope } from "effect"
import { inScope, pullOf, streamOf } from "#effect"
import type * as Http from "#effect/http"
import type { Pull } from "../effect/shapes.js"

/**
 * Runs a streamed body as far as its first chunk, so that a failure to start comes while the status can still be
 * chosen. Any other value passes through.
 */
export const beginBody = <A>(http: typeof Http, value: A): Effect.Effect<A> => {
  if (!http.isResponse(value) || value.body._tag !== "Stream") return Effect.succeed(value)
  const { body } = value
  return Effect.gen(function* () {
    const source = Option.getOrUndefined(yield* Effect.serviceOption(http.Request))?.source
    // After a failure Node's server ends the response normally, so half a body would look complete. Cut the socket.
    const cut = Effect.sync(() => (source as { socket?: { destroy(): void } } | undefined)?.socket?.destroy())
    const respondWith = (open: Effect.Effect<Pull<Uint8Array, unknown>, never, Scope.Scope>): A =>
      http.withStream(value, body, streamOf(Effect.map(open, (pull) => Effect.onError(pull, () => cut)))) as A

    const scope = yield* Effect.serviceOption(Scope.Scope)
    // The first event may be a long time coming, and a client waits for the headers.
    if (Option.isNone(scope) || body.contentType.startsWith("text/event-stream"))
      return respondWith(pullOf(body.stream))
    const pull = yield* inScope(pullOf(body.stream), scope.value)
    const early = [yield* Effect.orDie(Effect.interruptible(pull))]
    return respondWith(Effect.succeed(Effect.suspend(() => (early.length > 0 ? Effect.succeed(early.pop()) : pull))))
  })
}
