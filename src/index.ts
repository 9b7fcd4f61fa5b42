export * as ConnectionPool from "./ConnectionPool.js"
export * from "./PoolError.js"
export * from "./QueryError.js"
