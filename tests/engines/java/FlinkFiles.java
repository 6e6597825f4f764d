import java.time.Duration;
import org.apache.flink.api.common.functions.RichMapFunction;
import org.apache.flink.api.common.serialization.SimpleStringEncoder;
import org.apache.flink.api.common.state.CheckpointListener;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.RestartStrategyOptions;
import org.apache.flink.connector.file.sink.FileSink;
import org.apache.flink.core.fs.Path;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.filesystem.rollingpolicies.DefaultRollingPolicy;

/** Writes the ids from 1 to COUNT as JSON to DIRECTORY, failing once on the way. */
public class FlinkFiles {
  public static void main(String[] arguments) throws Exception {
    var configuration = new Configuration();
    configuration.set(RestartStrategyOptions.RESTART_STRATEGY, "fixed-delay");
    configuration.set(RestartStrategyOptions.RESTART_STRATEGY_FIXED_DELAY_ATTEMPTS, 1);
    var flink = StreamExecutionEnvironment.createLocalEnvironment(1, configuration);
    flink.enableCheckpointing(300);
    // Files span checkpoints, so recovery has to cut one back and go on writing it.
    var rolling = DefaultRollingPolicy.builder().withRolloverInterval(Duration.ofSeconds(1));
    var sink =
        FileSink.forRowFormat(new Path(arguments[0]), new SimpleStringEncoder<String>())
            .withRollingPolicy(rolling.<String, String>build())
            .withBucketCheckInterval(100);
    flink.fromSequence(1, Long.parseLong(arguments[1])).map(new FailsOnce()).sinkTo(sink.build());
    flink.execute();
  }

  static class FailsOnce extends RichMapFunction<Long, String> implements CheckpointListener {
    private int checkpoints;
    private int rowsSince;

    @Override
    public String map(Long id) throws Exception {
      Thread.sleep(2);
      int attempt = getRuntimeContext().getTaskInfo().getAttemptNumber();
      if (attempt == 0 && checkpoints >= 6 && ++rowsSince > 20) {
        throw new IllegalStateException("the planned failure");
      }
      return "{\"id\": " + id + ", \"attempt\": " + attempt + "}";
    }

    @Override
    public void notifyCheckpointComplete(long checkpoint) {
      checkpoints++;
    }
  }
}
