import type { EventEmitter } from "node:events"
import type { Connection } from "@effect/sql/SqlConnection"
import type { SqlError } from "@effect/sql/SqlError"
import { Chunk, Effect, Exit, Stream } from "effect"
import type { LentConnection } from "../session/LentConnection.js"
import type { Statement } from "../session/Wire.js"
import type { Site } from "../diagnostics/site.js"
import { refuse } from "../pool/turns.js"
import type { Backend, Route } from "./Backend.js"
import { toSqlError } from "./errors.js"

type Values = ReadonlyArray<unknown>
type Transform = Parameters<Connection["execute"]>[2]
type Rows = Effect.Effect<ReadonlyArray<any>, SqlError>

/** Runs statements on the given lent or, when there is none, borrows for each. */
export class RoutedConnection<Client extends EventEmitter, Result> implements Connection {
  readonly #backend: Backend<Client, Result>
  readonly #route: Route<Client, Result>
  readonly #site: Site | undefined
  readonly #lent: LentConnection<Client, Result> | undefined

  constructor(
    backend: Backend<Client, Result>,
    route: Route<Client, Result>,
    site: Site | undefined,
    lent: LentConnection<Client, Result> | undefined
  ) {
    this.#backend = backend
    this.#route = route
    this.#site = site
    this.#lent = lent
  }

  execute(text: string, values: Values, transform: Transform): Rows {
    return this.#rows({ text, values, prepare: true, last: !this.#lent }, transform)
  }

  executeUnprepared(text: string, values: Values, transform: Transform): Rows {
    return this.#rows({ text, values, last: !this.#lent }, transform)
  }

  executeValues(text: string, values: Values): Rows {
    return this.#rows({ text, values, prepare: true, rowsAsArrays: true, last: !this.#lent }, undefined)
  }

  executeRaw(text: string, values: Values): Effect.Effect<unknown, SqlError> {
    return this.#run({ text, values, prepare: true, last: !this.#lent }, this.#backend.raw)
  }

  executeStream(text: string, values: Values, transform: Transform): Stream.Stream<any, SqlError> {
    const refusal = this.#refusal(text)
    if (refusal) return refuse(refusal)
    const last = !this.#lent
    const lent = this.#lent ? Effect.succeed(this.#lent) : this.#route.get(this.#site)
    const rows = Stream.unwrapScoped(
      Effect.map(lent, (lent) => this.#backend.stream(lent, { text, values, last }, this.#route))
    )
    return Stream.mapError(
      transform
        ? Stream.mapChunks(rows, (chunk) => Chunk.unsafeFromArray(transform(Chunk.toReadonlyArray(chunk))))
        : rows,
      toSqlError
    )
  }

  #refusal(text: string): SqlError | undefined {
    const error = this.#lent || typeof text !== "string" ? undefined : this.#backend.checkStandalone(text, this.#site)
    return error && toSqlError(error)
  }

  #rows(statement: Statement, transform: Transform): Rows {
    const { rows } = this.#backend
    return this.#run(statement, transform ? (result) => transform(rows(result)) : rows)
  }

  #run<A>(statement: Statement, present: (result: Result) => A): Effect.Effect<A, SqlError> {
    const route = this.#route
    const refusal = this.#refusal(statement.text)
    if (refusal) return refuse(refusal)
    return Effect.matchEffect(
      this.#lent ? route.run(this.#lent, statement) : route.use(this.#site, (lent) => route.run(lent, statement)),
      { onFailure: (error) => Exit.fail(toSqlError(error)), onSuccess: (result) => Exit.succeed(present(result)) }
    )
  }
}
