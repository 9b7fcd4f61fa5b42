import { Effect } from "effect"
import type { Connection as StockConnection } from "effect/sql/SqlConnection"
import type { SqlError } from "effect/sql/SqlError"
import type { Site } from "../../diagnostics/site.js"
import type { LentConnection } from "../../session/LentConnection.js"
import type { Route } from "../../session/Route.js"
import type { Backend } from "../../sql/Backend.js"
import { RoutedConnection } from "../../sql/RoutedConnection.js"

export type Batch = Parameters<NonNullable<StockConnection["executeBatch"]>>[0]
export type Batched = ReturnType<NonNullable<StockConnection["executeBatch"]>>

export interface Backend4 extends Backend<SqlError> {
  readonly batch: (batch: Batch, route: Route, site: Site | undefined, lent: LentConnection | undefined) => Batched
}

/** What Effect 4 asks of a connection beyond Effect 3. */
export class Connection extends RoutedConnection<SqlError> implements StockConnection {
  readonly executeBatch: (batch: Batch) => Batched
  readonly executeValuesUnprepared: StockConnection["executeValuesUnprepared"]

  constructor(backend: Backend4, route: Route, site: Site | undefined, lent: LentConnection | undefined) {
    super(backend, route, site, lent)
    this.executeValuesUnprepared = (text, values) =>
      this.run({ text, values, rowsAsArrays: true, last: !lent }, backend.rows)
    // The route is looked up again, because a batch may be inside a `readOnly` that its transaction is not.
    this.executeBatch = (batch) =>
      Effect.withFiber((fiber) => backend.batch(batch, backend.routeFor(fiber), site, lent))
  }
}
