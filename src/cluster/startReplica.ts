import { Effect, Redacted, type Scope } from "effect"
import { BadOption } from "../options/rules.js"
import { definedFields } from "../options/settings.js"
import { optionalPools } from "../pool/api.js"
import type { ConnectError, PoolConfigError } from "../pool/errors.js"
import { checkOptions, type Secret } from "../pool/readOptions.js"
import { parsePgUrl, type PgPlan } from "../postgres/connect/plan.js"
import { type PgOptions, type RunningPg, startPg } from "../postgres/start.js"
import type { Tuning } from "../session/startDatabasePool.js"

/** A URL, or driver options. What it leaves out is as for the primary. */
export type Replica<R> = Secret | (PgOptions<R> & { readonly username?: string | undefined })

/** How long the first reads wait for a replica, so that they need not go to the primary. */
const START_UP_PATIENCE = 1_000

/** Checks the option `replicas`, and gives those that have options of their own. */
export const listReplicaOptions = (given: unknown = []): Array<object> => {
  const isReplica = (it: unknown): boolean =>
    typeof it === "string" ? it.trim() !== "" : typeof it === "object" && it !== null
  if (!Array.isArray(given) || !given.every(isReplica))
    throw new BadOption("replicas", "is not a list of URLs or options. Check that each variable in it is set.")
  return given.filter((it) => typeof it === "object" && !Redacted.isRedacted(it))
}

export interface StartedReplica {
  readonly running: RunningPg
  /** It has no connection until this runs. */
  readonly connect: Effect.Effect<void>
}

export const startReplica = <R>(
  replica: Replica<R>,
  index: number,
  primary: PgOptions<R>,
  plan: PgPlan,
  { laterMinSize, moreSeries }: Tuning
): Effect.Effect<StartedReplica, ConnectError | PoolConfigError, R | Scope.Scope> =>
  Effect.gen(function* () {
    const own = typeof replica === "string" || Redacted.isRedacted(replica) ? { url: replica } : replica
    const url = yield* checkOptions(own, (plain) => parsePgUrl(plain.url))
    const hasOwnPassword = (own.password ?? url?.password) !== undefined
    const ownUser = url?.user || own.username || own.user
    // A user that is assigned to the primary's options takes the place of that same user only.
    const keepsOwnUser = ownUser !== undefined && ownUser !== plan.config.user
    const { assigned } = plan
    const options = {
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
      ...(keepsOwnUser && assigned && { assigned: () => ({ ...assigned(), user: undefined }) }),
      ...(hasOwnPassword && { credentials: undefined, assigned: undefined }),
      name: `${primary.name ?? "default"}-replica-${index + 1}`,
      targetSessionAttrs: "any" as const,
      ...(own.username && { user: own.username }),
      ...definedFields(own),
      minSize: 0,
      failFast: false
    }
    const running = yield* startPg<R>(options, moreSeries && { moreSeries })
    optionalPools.add(running.pool)
    // At least one, because a replica counts as up only while it has an open connection.
    const minSize = Math.min((own.minSize ?? laterMinSize ?? primary.minSize) || 1, running.settings.maxSize)
    const connect = Effect.andThen(
      running.pool.resize({ minSize }),
      Effect.timeout(Effect.interruptible(running.firstConnect), START_UP_PATIENCE)
    )
    return { running, connect: Effect.ignore(connect) }
  })
