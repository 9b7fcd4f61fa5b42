import dns from "node:dns"
import { isIP } from "node:net"
import { Effect, type Scope } from "effect"
import { callback, errorOf, forkChild } from "#effect"
import { describeError, property } from "../../diagnostics/words.js"
import type { Endpoint, ServerRole } from "../../options/target.js"
import { isWorker } from "../../options/workers.js"
import { closeOnError } from "../../pool/fibers.js"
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

/**
 * An endpoint for each address of the host's name. A name with one address in each family, such as localhost, is one server,
 * and is left to the socket. So is one that cannot be looked up, whose error the socket then reports.
 */
export const addressesOf = (endpoint: Endpoint): Effect.Effect<ReadonlyArray<Endpoint>> => {
  if (isWorker || isIP(endpoint.host) || endpoint.host.startsWith("/")) return Effect.succeed([endpoint])
  return callback((resume) =>
    dns.lookup(endpoint.host, { all: true, hints: dns.ADDRCONFIG }, (error, all) => {
      const found = error ? [] : [...new Set(all.map(({ address }) => address))]
      const hasSeveral = found.length > new Set(found.map(isIP)).size
      resume(Effect.succeed(hasSeveral ? found.map((address) => ({ ...endpoint, address })) : [endpoint]))
    })
  )
}

const allFailed = (endpoints: ReadonlyArray<Endpoint>, errors: ReadonlyArray<unknown>): Error => {
  const reasons = endpoints.map(
    ({ host, address, port }, index) =>
      `${address ? `${host} at ${address}` : host}:${port}: ${describeError(errors[index])}`
  )
  // Programs look at the code. That of a server which has answered says more than that of a socket.
  const code = property(
    errors.find((error) => property(error, "severity") ?? property(error, "sqlState")) ?? errors[0],
    "code"
  )
  return Object.assign(new AggregateError(errors, `no host would do (${reasons.join("; ")})`), code ? { code } : {})
}

/**
 * Tries the hosts in order and gives the first success. A silent host delays the next by its head start only. A success that
 * is not preferred counts only when the other hosts have had their chance.
 */
export const firstHost = <A>(
  endpoints: ReadonlyArray<Endpoint>,
  attempt: (endpoint: Endpoint) => Effect.Effect<A, unknown, Scope.Scope>,
  isPreferred: (success: A) => boolean
): Effect.Effect<A, unknown, Scope.Scope> =>
  Effect.suspend(() => {
    if (endpoints.length === 1) return closeOnError(attempt(endpoints[0]!))
    const errors: Array<unknown> = []
    const starts = [new Latch(true), ...endpoints.map(() => new Latch())]
    const [passedOver, allPassedOver] = [new Set<Endpoint>(), new Latch()]
    const othersHadTheirChance = Effect.andThen(
      starts.at(-1)!.await,
      Effect.timeoutOption(allPassedOver.await, 2 * HEAD_START)
    )
    const attempts = endpoints.map((endpoint, index) => {
      const letNextStart = Effect.sync(starts[index + 1]!.open)
      const passOver = Effect.map(letNextStart, () => {
        if (passedOver.add(endpoint).size === endpoints.length) allPassedOver.open()
      })
      return starts[index]!.await.pipe(
        Effect.andThen(forkChild(Effect.delay(letNextStart, HEAD_START))),
        Effect.andThen(attempt(endpoint)),
        Effect.tap((success) => (isPreferred(success) ? Effect.void : Effect.andThen(passOver, othersHadTheirChance))),
        closeOnError,
        Effect.onError((cause) => ((errors[index] = errorOf(cause)), passOver))
      )
    })
    return Effect.mapError(Effect.raceAll(attempts), () => allFailed(endpoints, errors))
  })
