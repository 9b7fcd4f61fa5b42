import { Effect } from "effect"
import { errorOf, forkChild } from "#effect"
import { describeError } from "../../diagnostics/words.js"
import type { Endpoint, ServerRole } from "../../options/target.js"
import { Latch } from "../../pool/Latch.js"
import type { ServerState } from "../Wire.js"

/** How long a host gets to answer before the next one is tried in parallel. */
const HEAD_START = 500

export const fitsRole = (state: ServerState, role: ServerRole): boolean => {
  switch (role) {
    case "read-write":
      return !state.readOnly
    case "read-only":
      return state.readOnly
    case "primary":
      return !state.standby
    case "standby":
      return state.standby
    default:
      return true
  }
}

/** Tries the hosts in order and gives the first success. A silent host delays the next by its head start only. */
export const firstHost = <A, R>(
  endpoints: ReadonlyArray<Endpoint>,
  attempt: (endpoint: Endpoint) => Effect.Effect<A, unknown, R>
): Effect.Effect<A, unknown, R> =>
  Effect.suspend(() => {
    if (endpoints.length === 1) return attempt(endpoints[0]!)
    const errors: Array<unknown> = []
    const starts = endpoints.map((_, index) => new Latch(index === 0))
    const attempts = endpoints.map((endpoint, index) => {
      const letNextStart = Effect.sync(() => starts[index + 1]?.open())
      return starts[index]!.await.pipe(
        Effect.andThen(forkChild(Effect.delay(letNextStart, HEAD_START))),
        Effect.andThen(attempt(endpoint)),
        Effect.onError((cause) => ((errors[index] = errorOf(cause)), letNextStart))
      )
    })
    return Effect.mapError(Effect.raceAll(attempts), () => {
      const reasons = endpoints.map(({ host, port }, index) => `${host}:${port}: ${describeError(errors[index])}`)
      return new AggregateError(errors, `no host would do (${reasons.join("; ")})`)
    })
  })
