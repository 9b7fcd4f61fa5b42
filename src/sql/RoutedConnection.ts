import { Effect, Exit, type Scope, Stream } from "effect"
import { streamOf } from "#effect"
import type { Site } from "../diagnostics/site.js"
import { refuse } from "../pool/fibers.js"
import type { LentConnection } from "../session/LentConnection.js"
import type { QueryError } from "../session/QueryError.js"
import { checkStandalone, type Remedies } from "../session/statements/standalone.js"
import type { Statement } from "../session/Wire.js"
import type { Route } from "../session/Route.js"
import type { Backend } from "./Backend.js"

type Values = ReadonlyArray<unknown>
export type Transform = (<A extends object>(rows: ReadonlyArray<A>) => ReadonlyArray<A>) | undefined

const remedies: Remedies = {
  transaction: "sql.withTransaction",
  session: "sql.reserve, in a scope that lasts for as long as it is needed"
}

/** While the stream's scope is open, its loan does not count as idle. */
const countStream = ({ session }: LentConnection): Effect.Effect<unknown, never, Scope.Scope> =>
  Effect.acquireRelease(
    Effect.sync(() => session.activity.openStream()),
    (close) => Effect.sync(close)
  )

/** An SQL client's `Connection`. It runs statements on the lent connection or, when there is none, borrows for each. */
export class RoutedConnection<E> {
  readonly #backend: Backend<E>
  readonly #route: Route
  readonly #site: Site | undefined
  readonly #lent: LentConnection | undefined

  constructor(backend: Backend<E>, route: Route, site: Site | undefined, lent: LentConnection | undefined) {
    this.#backend = backend
    this.#route = route
    this.#site = site
    this.#lent = lent
  }

  execute(text: string, values: Values, transform: Transform): Effect.Effect<ReadonlyArray<any>, E> {
    return this.run({ text, values, prepare: true, last: !this.#lent }, this.#rows(transform))
  }

  executeUnprepared(text: string, values: Values, transform: Transform): Effect.Effect<ReadonlyArray<any>, E> {
    return this.run({ text, values, last: !this.#lent }, this.#rows(transform))
  }

  executeValues(text: string, values: Values): Effect.Effect<ReadonlyArray<any>, E> {
    return this.run({ text, values, prepare: true, rowsAsArrays: true, last: !this.#lent }, this.#backend.rows)
  }

  executeRaw(text: string, values: Values): Effect.Effect<unknown, E> {
    return this.run({ text, values, prepare: true, last: !this.#lent }, this.#backend.raw)
  }

  executeStream(text: string, values: Values, transform: Transform): Stream.Stream<any, E> {
    const [backend, route, refusal] = [this.#backend, this.#route, this.#refusal(text)]
    const lent = refusal ? refuse(refusal) : this.#lent ? Effect.succeed(this.#lent) : route.get(this.#site)
    const open = Effect.flatMap(Effect.tap(lent, countStream), (lent) =>
      backend.stream(lent, { text, values, last: !this.#lent }, route)
    )
    const shape = (rows: ReadonlyArray<any> | undefined): typeof rows => (rows && transform ? transform(rows) : rows)
    const shaped = Effect.map(open, (pull) => Effect.map(pull, shape))
    return Stream.mapError(streamOf(shaped), backend.toSqlError)
  }

  run<A>(statement: Statement, present: (result: any) => A): Effect.Effect<A, E> {
    const route = this.#route
    const lent = this.#lent
    const refusal = this.#refusal(statement.text)
    const { toSqlError } = this.#backend
    if (lent && !lent.revoked) lent.session.activity.noteSite(this.#site)
    if (refusal) return refuse(toSqlError(refusal))
    const running = lent
      ? route.run(lent, statement)
      : route.use(this.#site, (lent) => route.run(lent, statement), statement)
    return Effect.matchEffect(running, {
      onFailure: (error) => Exit.fail(toSqlError(error)),
      onSuccess: (result) => Exit.succeed(present(result))
    })
  }

  #refusal(text: string): QueryError | undefined {
    if (this.#lent || typeof text !== "string") return undefined
    return checkStandalone(this.#backend.running.context, text, this.#site, remedies)
  }

  #rows(transform: Transform): (result: unknown) => ReadonlyArray<any> {
    const { rows } = this.#backend
    return transform ? (result) => transform(rows(result)) : rows
  }
}
