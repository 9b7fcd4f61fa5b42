import { Effect, Predicate, Redacted } from "effect"
import { catchAll } from "#effect"
import { DELAY_AFTER_PERMANENT_FAILURE } from "../../core/Backoff.js"
import { describeError, property } from "../../diagnostics/words.js"
import { BadOption } from "../../options/rules.js"
import { definedFields } from "../../options/settings.js"
import type { Endpoint, Login } from "../../options/target.js"
import { awaiting } from "../../pool/fibers.js"
import { reveal, type Secret } from "../../pool/readOptions.js"
import type { Plan, Wire } from "../Wire.js"

/** What is left out is as in the URL or the other options. */
export interface Credentials {
  readonly user?: Secret | undefined
  readonly password?: Secret | undefined
}

/** A function is told which server is about to be dialled, since a token may be good for one host only. */
export type CredentialsOption<R = never> =
  | Effect.Effect<Credentials, unknown, R>
  | ((
      server: Pick<Endpoint, "host" | "port">
    ) => Credentials | PromiseLike<Credentials> | Effect.Effect<Credentials, unknown, R>)

/** A cancel cannot wait for a slow secret store, so after this it uses the login that its session had. */
const FETCH_PATIENCE = 200

const isFetched = (option: unknown): boolean => Effect.isEffect(option) || typeof option === "function"

export const checkCredentials = (option: unknown): void => {
  if (option !== undefined && !isFetched(option))
    throw new BadOption("credentials", "is not a function or an Effect. For fixed ones, set user and password.")
}

const valueOf = (option: unknown, { host, port }: Endpoint): Effect.Effect<unknown, unknown> => {
  if (Effect.isEffect(option)) return option as Effect.Effect<unknown, unknown>
  if (typeof option !== "function") return Effect.succeed(option)
  const called = awaiting(async () => option({ host, port }) as unknown)
  return Effect.flatMap(called, (given) => (Effect.isEffect(given) ? (given as typeof called) : Effect.succeed(given)))
}

const isSecret = (value: unknown): boolean =>
  value === undefined || typeof value === "string" || Redacted.isRedacted(value)

const readCredentials = (given: unknown): Effect.Effect<Credentials, Error> => {
  const [user, password] = [property(given, "user"), property(given, "password")]
  const problem =
    user === undefined && Predicate.hasProperty(given, "username")
      ? "it gave username. Call that user"
      : isSecret(user) && isSecret(password) && typeof given === "object" && given !== null
        ? undefined
        : "it did not give an object whose user and password are strings"
  return problem ? Effect.fail(new Error(problem)) : Effect.succeed({ user, password } as Credentials)
}

interface Refusal {
  readonly login: Login
  readonly error: unknown
  readonly at: number
}

/** Says who logs in at each connect. */
export class Logins {
  /** How many calls of `credentials` have yet to answer. */
  pendingFetches = 0
  private isFetched: boolean
  private hasSucceeded = false
  /** The latest on each host. */
  private refusals: Map<string, Refusal> | undefined = undefined

  constructor(
    private readonly options: { readonly password?: unknown; readonly credentials?: unknown },
    private readonly plan: Plan<Wire>,
    private readonly now: () => number
  ) {
    this.isFetched = isFetched(options.password) || isFetched(options.credentials)
  }

  /** A refused login is then taken for a rotation that is under way, and callers wait while the pool fetches again. */
  get mayChange(): boolean {
    return this.isFetched && this.hasSucceeded
  }

  /** For a session's own endpoint it keeps that session's user, since no other may look at it or stop it. */
  for(endpoint: Endpoint): Effect.Effect<Login, unknown> {
    const earlier = endpoint.login
    if (earlier) {
      const latest = Effect.map(this.fetch(endpoint), (login) => (login.user === earlier.user ? login : earlier))
      return catchAll(Effect.timeout(Effect.interruptible(latest), FETCH_PATIENCE), () => Effect.succeed(earlier))
    }
    return Effect.tap(this.fetch(endpoint), ({ user, password }) => {
      const refusal = this.refusals?.get(`${endpoint.host} ${endpoint.port}`)
      const isSame = refusal && refusal.login.user === user && refusal.login.password === password
      // Repeated bad logins can lock an account, so one that was refused is not sent again at once.
      return isSame && this.now() - refusal.at < DELAY_AFTER_PERMANENT_FAILURE
        ? Effect.fail(refusal.error)
        : Effect.void
    })
  }

  private fetch(endpoint: Endpoint): Effect.Effect<Login, unknown> {
    const { plan, options } = this
    const { password = plan.urlPassword, credentials = {} } = options
    const given = Effect.acquireUseRelease(
      Effect.sync(() => this.pendingFetches++),
      () => valueOf(credentials, endpoint),
      () => Effect.sync(() => this.pendingFetches--)
    )
    const fromOption = Effect.mapError(
      Effect.flatMap(given, readCredentials),
      (cause) => new Error(`option credentials failed: ${describeError(cause)}`, { cause })
    )
    return Effect.flatMap(fromOption, (fetched) => {
      const assigned = plan.assigned?.()
      const [user, secret] = [fetched.user ?? assigned?.user, fetched.password ?? (assigned?.password || password)]
      // pg calls a function itself, with all its connection's parameters.
      const isForPg = plan.dialect.syntax === "postgres" && !Effect.isEffect(secret)
      this.isFetched ||= isFetched(secret)
      return Effect.map(isForPg ? Effect.succeed(secret) : valueOf(secret, endpoint), (secret) =>
        definedFields<object>({
          user: user ? reveal(user) : undefined,
          password: secret ? reveal(secret as Secret) : undefined
        })
      )
    })
  }

  succeeded(): void {
    this.hasSucceeded = true
  }

  failed({ host, port, login }: Endpoint, error: unknown): void {
    if (!this.mayChange || typeof login!.password === "function" || !this.plan.dialect.isPermanent(error)) return
    this.refusals ??= new Map()
    this.refusals.set(`${host} ${port}`, { login: login!, error, at: this.now() })
  }
}
