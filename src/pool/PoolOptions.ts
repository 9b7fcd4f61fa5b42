import type { Config, Effect, Scope } from "effect"
import type { DurationInput, WrapConfig } from "#effect"
import type { ConnectionBudget } from "./SharedBudget.js"

/** The options that every pool takes. `Duration.infinity` turns a time off. */
export interface PoolOptions {
  /** The label on metrics, logs and errors. Default: `"default"`. */
  readonly name?: string | undefined
  /** The most connections, counting those that are opening or closing. Default: 10. */
  readonly maxSize?: number | undefined
  /** How many are kept open; 0 connects on first use. Default: `maxSize`. */
  readonly minSize?: number | undefined
  /** A caller is refused at once when borrowed + waiting is already `maxSize + maxWait`. Default: no limit. */
  readonly maxWait?: number | undefined
  /** One deadline for the whole borrow, across retries and pings. Default: 3 seconds. */
  readonly waitTimeout?: DurationInput | undefined
  /** The deadline of one attempt to connect. Default: 10 seconds. */
  readonly connectTimeout?: DurationInput | undefined
  /** Connections above `minSize` close when they have been idle this long. Default: 10 minutes. */
  readonly idleTimeout?: DurationInput | undefined
  /** Connections retire at this age, less up to 10% jitter, but never while borrowed. Default: 30 minutes. */
  readonly maxLifetime?: DurationInput | undefined
  /** Connections retire after this many loans. Default: no limit. */
  readonly maxUses?: number | undefined
  /** A connection that has been idle this long is pinged before it is lent. Default: 500 millis. */
  readonly validateAfter?: DurationInput | undefined
  /** How often idle connections are pinged. Default: 30 seconds. */
  readonly heartbeatInterval?: DurationInput | undefined
  /** Default: 1 second. */
  readonly pingTimeout?: DurationInput | undefined
  /** Default: 2 seconds. */
  readonly resetTimeout?: DurationInput | undefined
  /** A loan that has done nothing for this long is logged, with its line. Default: 20 seconds. */
  readonly leakTimeout?: DurationInput | undefined
  /** How long closing waits for borrowers before it closes their connections. Default: 5 seconds. */
  readonly closeTimeout?: DurationInput | undefined
  /** Limits for the lanes that need them: connections that are kept for a lane, and the most that it may hold. */
  readonly lanes?:
    Readonly<Record<string, { readonly reserve?: number | undefined; readonly max?: number | undefined }>> | undefined
  /** A limit that it shares with other pools. With one, `minSize` is 0 by default, and other pools cannot take it. */
  readonly budget?: ConnectionBudget | undefined
  /** Record each borrower's file and line. Default: true. */
  readonly captureSites?: boolean | undefined
  /** Wait for the first connection at start-up, and fail if it fails. Default: true, unless `minSize` is 0. */
  readonly failFast?: boolean | undefined
  /** The database server's CPU cores, for the sizing advice. */
  readonly databaseCores?: number | undefined
  /** The database server's disks, for the sizing advice. Default: 1. */
  readonly databaseDisks?: number | undefined
}

/** How to open and look after connections of any kind. All of it runs in the pool's context, never a borrower's. */
export interface Lifecycle<A, E = never, R = never> {
  /** Opens one connection. Each gets a `Scope` of its own, which closes when the pool is done with it. */
  readonly acquire: Effect.Effect<A, E, R | Scope.Scope>
  /** Fails when the connection is no longer usable. */
  readonly ping?: ((connection: A) => Effect.Effect<unknown, unknown, R>) | undefined
  /** Runs after every release, off the borrower's path. If it fails, the connection is replaced. */
  readonly reset?: ((connection: A) => Effect.Effect<unknown, unknown, R>) | undefined
  /** Ends when the connection dies. The pool then replaces it at once, even if it is borrowed. */
  readonly awaitDeath?: ((connection: A) => Effect.Effect<unknown, unknown, R>) | undefined
  /** True for a failure of `acquire` that waiting will not cure, such as a wrong password. */
  readonly isPermanent?: ((error: E) => boolean) | undefined
}

/** Options in which any value may be a `Config`. Sizes and times may also be read as text. */
export type Configurable<Options> =
  | WrapConfig<Options>
  | {
      readonly [K in keyof Options]:
        | Options[K]
        | WrapConfig<NonNullable<Options[K]>>
        | Config.Config<Options[K]>
        | (NonNullable<Options[K]> extends ReadonlyArray<infer Item> ? ReadonlyArray<Item | Configurable<Item>> : never)
        | (K extends "lanes" ? Readonly<Record<string, Configurable<{ reserve?: number; max?: number }>>> : never)
        | (NonNullable<Options[K]> extends DurationInput ? Config.Config<string> : never)
    }
