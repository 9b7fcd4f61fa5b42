import { Effect, Redacted, type Scope } from "effect"
import { definedFields } from "../../options/settings.js"
import type { ConnectError, PoolConfigError } from "../../pool/errors.js"
import { checkOptions, type Secret } from "../../pool/readOptions.js"
import { parsePgUrl, type PgPlan } from "../../postgres/connect/plan.js"
import { type PgOptions, type RunningPg, startPg } from "../../postgres/start.js"

/** A URL, or driver options. What it leaves out is as for the primary. */
export type Replica<R> = Secret | (PgOptions<R> & { readonly username?: string | undefined })

/** How long start-up waits for a replica, so that the first reads need not go to the primary. */
const START_UP_PATIENCE = 1_000

export const startReplica = <R>(
  replica: Replica<R>,
  index: number,
  primary: PgOptions<R>,
  plan: PgPlan
): Effect.Effect<RunningPg, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    const own = typeof replica === "string" || Redacted.isRedacted(replica) ? { url: replica } : replica
    const url = yield* checkOptions(own, (plain) => parsePgUrl(plain.url))
    const minSize = own.minSize ?? primary.minSize
    const running = yield* startPg<R>({
      ...plan.urlOptions,
      ...definedFields(primary),
      ...plan.config,
      ...plan.target.endpoints[0],
      url: undefined,
      overrides: undefined,
      budget: undefined,
      faults: undefined,
      ssl: undefined,
      inherits: plan.config,
      password: url?.password ?? primary.password ?? plan.urlPassword,
      name: `${primary.name ?? "default"}-replica-${index + 1}`,
      targetSessionAttrs: "any",
      ...(own.username && { user: own.username }),
      ...own,
      // At least one, because a replica counts as up only while it has an open connection.
      minSize: minSize === undefined ? undefined : Math.min(minSize || 1, own.maxSize ?? Infinity),
      failFast: false
    })
    yield* Effect.ignore(Effect.timeout(Effect.interruptible(running.firstConnect), START_UP_PATIENCE))
    return running
  })
